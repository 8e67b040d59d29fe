"""What a captured step may not do: read on the host, use float64, or fall back to the CPU."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_npu_spec.tools.sim import counters
from vllm_npu_spec.tools.sim.errors import CaptureError, require
from vllm_npu_spec.tools.sim.tensors import by_name, map_leaves, tensors_in, written_by

# The dispatcher does not see these on CPU tensors, or cannot tell them from legal calls.
Functions = list[tuple[object, str]]
HOST_READS: Functions = [(torch.Tensor, name) for name in ("item", "tolist", "numpy", "cpu")]
HOST_DATA: Functions = [(torch, name) for name in ("tensor", "from_numpy", "frombuffer")]
HOST_DATA += [(torch.Tensor, "new_tensor")]

_SYNCING = {
    *("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"),
    *("nonzero", "nonzero_numpy", "argwhere", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COMPOSITES = (
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)
_cleared: set[tuple] = set()


@contextlib.contextmanager
def watching(functions: Functions, watcher: Callable) -> Iterator[None]:
    """Calls `watcher(name, args)` before each call that this thread makes to the functions."""
    thread = threading.get_ident()

    def watched(name: str, function: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                watcher(name, args)
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as undo:
        for owner, name in functions:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, watched(name, getattr(owner, name)))
        yield


def refuse_float64(op: OpOverload, value: Any) -> None:
    for tensor in tensors_in(value):
        if tensor.dtype is torch.float64:
            raise CaptureError(f"{op} uses float64, which an NPU lacks")


def check(op: OpOverload, args: Any, kwargs: dict) -> None:
    """Raises unless an NPU could run this aten call inside a graph."""
    counters.totals["aten_ops_checked"] += 1
    _check(op, args, kwargs)


def _check(op: OpOverload, args: Any, kwargs: dict) -> None:
    name, named = op._opname, by_name(op, args, kwargs)
    # A scalar is how Python spells `x[i] = 0`, which fills on the device.
    host_data = name == "lift_fresh" and args[0].dim() > 0
    require(not host_data, "a tensor is made from host data in a capture", CaptureError)
    if _syncs(name, named):
        raise CaptureError(f"{op} makes a host read in a capture")
    if _has_kernel(op, DispatchKey.PrivateUse1):
        return
    key = next((key for key in _COMPOSITES if _has_kernel(op, key)), None)
    if key is None:
        raise CaptureError(f"{op} has no NPU kernel and would fall back to the CPU")
    if torch.Tag.inplace_view in op.tags or name in ("view", "detach"):
        return
    # A composite is as good as its parts, so try each kind of call once and watch those.
    kind = (op, repr(map_leaves(lambda tensor: (tensor.dtype, tensor.dim()), named)))
    if kind not in _cleared:
        written = {id(tensor) for tensor in written_by(op, args, kwargs)}
        args, kwargs = map_leaves(lambda t: t.clone() if id(t) in written else t, [args, kwargs])
        with _Parts():
            op._op_dk(key, *args, **kwargs)
        _cleared.add(kind)


@functools.cache
def _has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _syncs(name: str, named: dict) -> bool:
    if name in _INDEXING:
        return any(t.dtype in (torch.bool, torch.uint8) for t in tensors_in(named["indices"]))
    if name == "repeat_interleave":
        return torch.is_tensor(named["repeats"]) and named.get("output_size") is None
    if name == "where":
        return len(named) == 1
    if name == "one_hot":
        return named.get("num_classes", -1) < 0
    return name in _SYNCING


class _Parts(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        # C++ wraps scalars as tensors, and they arrive here unwrapped.
        args = [
            torch.as_tensor(arg)
            if isinstance(arg, int | float) and isinstance(spec.type, torch.TensorType)
            else arg
            for spec, arg in zip(op._schema.arguments, args, strict=False)
        ]
        if op.namespace == "aten":
            _check(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))
