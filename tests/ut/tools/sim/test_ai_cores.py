"""Each slow pattern is named, and what replaces it is not: on data or none, whole or in parts."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_npu_spec.tools.sim.ai_cores import leaves_ai_cores

# Each takes int64 [4, 256] and an int64 index [4].
CASES = {
    "right shift": (lambda x, i: x >> 3, lambda x, i: x // 8),
    "a right shift": (lambda x, i: x.bitwise_right_shift_(x), lambda x, i: x.bitwise_xor_(x)),
    "different shapes": (lambda x, i: x[i[:, None], i], lambda x, i: x[i, i]),
    "of different shapes": (
        lambda x, i: x.int().index_put_((i[:, None], i), x[0, :4].int()),
        lambda x, i: x.int().index_put_((i, i), x[0, :4].int()),
    ),
    "over 100 indices": (
        lambda x, i: x[0].index_put_((x[1, :101],), x[2, :101]),
        lambda x, i: x[0].index_put_((x[1, :100],), x[2, :100]),
    ),
    "int64 pad": (lambda x, i: F.pad(i, (0, 1)), lambda x, i: F.pad(i.int(), (0, 1))),
    "int64 cumsum": (lambda x, i: i.int().cumsum(0), lambda x, i: i.cumsum(0, dtype=torch.int32)),
    "int64 scatter_add": (
        lambda x, i: x[0].scatter_add_(0, i, i),
        lambda x, i: x[0].int().scatter_add_(0, i, i.int()),
    ),
    "flip of bfloat16": (
        lambda x, i: x.bfloat16().flip(0),
        lambda x, i: x.bfloat16().index_select(0, i),
    ),
    "int64 masked_fill": (lambda x, i: x.masked_fill(x > 0, 1), lambda x, i: x.where(x <= 0, 1)),
    "an int64 masked_fill": (
        lambda x, i: x.masked_fill_(x > 0, 1),
        lambda x, i: x.int().masked_fill_(x > 0, 1),
    ),
    "integer sort": (lambda x, i: i.int().argsort(), lambda x, i: i.float().argsort()),
    "vocabulary": (
        lambda x, i: x.float().scatter(-1, x, x.float()),
        lambda x, i: x.float().scatter(-1, i[:, None], 0),
    ),
}


class Reasons(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.found += filter(None, [leaves_ai_cores(op, args, kwargs or {})])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("device", "whole"), [("cpu", True), ("meta", False)])
@pytest.mark.parametrize("pattern", CASES)
def test_a_pattern_is_named_and_its_replacement_is_not(pattern, device, whole):
    def reasons(work):
        with torch.inference_mode(whole):  # Outside it, composites arrive in parts.
            x = torch.zeros(4, 256, dtype=torch.int64, device=device)
            with Reasons() as mode:
                work(x, x[:, 0].clone())
        return mode.found

    slow, fast = map(reasons, CASES[pattern])
    assert len(slow) == 1 and pattern in slow[0]
    assert not fast
