"""Which aten calls leave the AI Cores, for the card's few ARM cores or for a scalar loop.

The patterns were read from the operator sources of CANN 9.1 (ops-math and ops-nn); none was timed
here. They need only shapes and dtypes, and match a composite as well as its parts.
"""

from typing import Any

import torch
from torch._ops import OpOverload

from vllm_npu_spec.tools.sim.tensors import by_name

_RIGHT_SHIFTS = {"__rshift__", "__irshift__", "bitwise_right_shift"}
_PUTS = {"index_put", "_index_put_impl", "_unsafe_index_put"}
_MOST_INT64_PUTS = 100
_SHORTEST_VOCABULARY = 128  # The tests' tiny models have to match too.


def leaves_ai_cores(op: OpOverload, args: Any, kwargs: dict) -> str | None:
    """The pattern that the call matches, and what to use instead. None if it stays on the cores."""
    if op.namespace != "aten":
        return None
    name = op._opname if op._opname.startswith("__") else op._opname.removesuffix("_")
    if name in _RIGHT_SHIFTS:
        return "a right shift; use floor division"
    if not (args and isinstance(source := args[0], torch.Tensor)):
        return None
    if name in _PUTS or name in ("index", "_unsafe_index"):
        indices = [index for index in args[1] if index is not None]
        if len({index.shape for index in indices}) > 1:
            return "index tensors of different shapes; use a flat index_select or index_copy_"
        many = any(index.numel() > _MOST_INT64_PUTS for index in indices)
        if name in _PUTS and source.dtype == torch.int64 and many:
            return f"an int64 index_put of over {_MOST_INT64_PUTS} indices; use index_copy_"
    if name in ("pad", "constant_pad_nd", "scatter_add") and source.dtype == torch.int64:
        return f"an int64 {name.replace('constant_pad_nd', 'pad')}; use int32 or float32"
    if name == "flip" and source.dtype == torch.bfloat16:
        return "a flip of bfloat16; use index_select"
    if name == "masked_fill" and source.dtype == torch.int64:
        return "an int64 masked_fill; use where"
    if name == "cumsum" and _sum_dtype(op, args, kwargs) == torch.int64:
        return "an int64 cumsum; pass dtype=torch.int32, or use float32"
    if name in ("sort", "argsort", "msort") and not source.is_floating_point():
        return "an integer sort; use float32"
    if name == "scatter":
        named = by_name(op, args, kwargs)
        spanned = named["index"].shape[named["dim"]]
        if spanned == source.shape[named["dim"]] >= _SHORTEST_VOCABULARY:
            return "a scatter along the vocabulary; mask by comparing with a cut-off value"
    return None


def _sum_dtype(op: OpOverload, args: Any, kwargs: dict) -> torch.dtype:
    """Torch widens a sum of integers to int64, unless it is told where the sum goes."""
    if dtype := kwargs.get("dtype"):
        return dtype
    if "out" in kwargs:
        return kwargs["out"].dtype
    keeps = args[0].is_floating_point() or op._opname.endswith("_")
    return args[0].dtype if keeps else torch.int64
