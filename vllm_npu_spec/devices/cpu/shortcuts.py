"""Operators that a replay hands to NumPy, which starts sooner and writes the result in place.

Only those whose results are exact, so that a replay gives what an eager step gives.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.cpu.ops import as_arrays

aten = torch.ops.aten
INTEGER_OPS = {
    aten.add: np.add,
    aten.sub: np.subtract,
    aten.mul: np.multiply,
    aten.floor_divide: np.floor_divide,
    aten.remainder: np.remainder,
    aten.gt: np.greater,
    aten.lt: np.less,
    aten.__and__: np.bitwise_and,
    aten.__xor__: np.bitwise_xor,
    aten.__rshift__: np.right_shift,
}
INTEGERS = {int, torch.int32, torch.int64}
FEW = 4096  # elements; beyond that, torch's threads win


def shortcut(op: Any, args: list[Any], results: list[Tensor]) -> Callable[[], object] | None:
    """A call that does what `op(*args)` does, and leaves what that returns in `results`."""
    if len(args) != 2:
        return None
    kinds = {arg.dtype if isinstance(arg, Tensor) else type(arg) for arg in args}
    if op is aten.copy_.default and kinds == {torch.float32}:
        return partial(np.copyto, *as_arrays(args))
    if not results:
        return None
    if op.overloadpacket in INTEGER_OPS and kinds <= INTEGERS and results[0].dtype != torch.int32:
        return partial(INTEGER_OPS[op.overloadpacket], *as_arrays([*args, *results]))
    if op is aten.to.dtype and {args[0].dtype, args[1]} <= INTEGERS:
        return partial(np.copyto, *as_arrays([*results, args[0]]))
    if op is aten.index.Tensor and args[0].dtype in INTEGERS and results[0].numel() <= FEW:
        if any(index is None for index in args[1]):
            return None
        (source, out), indices = as_arrays([args[0], *results]), tuple(as_arrays(args[1]))
        return lambda: np.copyto(out, source[indices])
    if op in (aten.argmax.default, aten.max.dim) and kinds == {torch.float32, int}:
        x, axis, *values, indices = as_arrays([*args, *results])

        def best() -> None:
            x.argmax(axis, out=indices)
            for out in values:
                x.max(axis, out=out)

        return best if x.ndim else None
    return None
