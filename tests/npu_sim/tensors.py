"""Walks over the tensors in operator arguments and results."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_leaves(function: Callable, value: Any, kind: type = torch.Tensor) -> Any:
    """Copies every container, so later changes to a host list do not reach the result."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_leaves(function, item, kind) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(function, item, kind) for name, item in value.items()}
    return value


def freeze(value: Any) -> Any:
    """Keeps the addresses, shapes and host values as they are now."""
    return map_leaves(torch.Tensor.detach, value)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def by_name(op: Any, args: Any, kwargs: dict) -> dict:
    """The arguments that were passed. The dispatcher drops those equal to their default."""
    return {spec.name: arg for spec, arg in zip(op._schema.arguments, args, strict=False)} | kwargs


def written_by(op: Any, args: Any, kwargs: dict) -> list[torch.Tensor]:
    named = by_name(op, args, kwargs)
    if op.namespace == "c10d":  # its schemas, like that of attention's `out`, mark no writes
        return list(tensors_in(named))
    if op._opname == "npu_kv_rmsnorm_rope_cache":
        return [named["k_cache"], named["ckv_cache"]]
    names = [
        spec.name
        for spec in op._schema.arguments
        if spec.name == "out" or (spec.alias_info and spec.alias_info.is_write)
    ]
    return list(tensors_in([named.get(name) for name in names]))
