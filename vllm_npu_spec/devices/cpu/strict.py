"""What a capture must not do, because an accelerator could not replay it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten
HOST_READS = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.equal,
    aten.allclose,
    aten.nonzero,
    aten.nonzero_numpy,
    aten.argwhere,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
# These never reach the dispatcher.
HOST_METHODS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}


class CaptureError(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} during graph capture: a replay would not repeat it.")


def check_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    packet = op.overloadpacket
    masked = packet in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
    unsized = (
        packet is aten.repeat_interleave
        and isinstance(args[min(1, len(args) - 1)], Tensor)
        and kwargs.get("output_size") is None
    )
    if packet in HOST_READS or masked or unsized:
        raise CaptureError(f"{op} reads a tensor on the host")
    if packet is aten.lift_fresh and args[0].dim():
        raise CaptureError("A tensor is made from host data")


class NoHostMethods(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in HOST_METHODS:
            raise CaptureError(f"Tensor.{func.__name__} reads a tensor on the host")
        return func(*args, **(kwargs or {}))
