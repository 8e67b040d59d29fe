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
    aten.__and__: np.bitwise_and,
    aten.__xor__: np.bitwise_xor,
    aten.__rshift__: np.right_shift,
}


def shortcut(op: Any, args: list[Any], results: list[Tensor]) -> Callable[[], object] | None:
    """A call that does what `op(*args)` does, and leaves what that returns in `results`."""
    if len(args) != 2:
        return None
    kinds = {arg.dtype if isinstance(arg, Tensor) else type(arg) for arg in args}
    if op is aten.copy_.default and kinds == {torch.float32}:
        return partial(np.copyto, *as_arrays(args))
    if op.overloadpacket in INTEGER_OPS and results and kinds - {int} == {torch.int64}:
        return partial(INTEGER_OPS[op.overloadpacket], *as_arrays([*args, *results]))
    if op in (aten.argmax.default, aten.max.dim) and kinds == {torch.float32, int}:
        x, axis, *values, indices = as_arrays([*args, *results])

        def best() -> None:
            x.argmax(axis, out=indices)
            for out in values:
                x.max(axis, out=out)

        return best if x.ndim else None
    return None
