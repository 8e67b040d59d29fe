"""Walks over the tensors in operator arguments and results."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, dict)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, _CONTAINERS):
                yield from tensors_in(item)
            elif isinstance(item, torch.Tensor):
                yield item


def map_leaves(function: Callable, value: Any, kind: type = torch.Tensor) -> Any:
    """Copies every container, so later changes to a host list do not reach the result."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, _SEQUENCES):
        return [map_leaves(function, item, kind) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(function, item, kind) for name, item in value.items()}
    return value


def freeze(value: Any) -> Any:
    """Keeps the addresses, shapes and host values as they are now."""
    return map_leaves(torch.Tensor.detach, value)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


@cache
def _parameters(op: Any) -> tuple[list[str], list[str]]:
    """The names of all, and of those that are written. Reading a schema is slow."""
    specs = op._schema.arguments
    written = [s for s in specs if s.name == "out" or (s.alias_info and s.alias_info.is_write)]
    return [spec.name for spec in specs], [spec.name for spec in written]


def by_name(op: Any, args: Any, kwargs: dict) -> dict:
    """The arguments that were passed. The dispatcher drops those equal to their default."""
    return dict(zip(_parameters(op)[0], args, strict=False)) | kwargs


def written_by(op: Any, args: Any, kwargs: dict) -> list[torch.Tensor]:
    named = by_name(op, args, kwargs)
    if op.namespace == "c10d":  # its schemas, like that of attention's `out`, mark no writes
        return list(tensors_in(named))
    if op._opname == "npu_kv_rmsnorm_rope_cache":
        return [named["k_cache"], named["ckv_cache"]]
    return list(tensors_in([named.get(name) for name in _parameters(op)[1]]))
