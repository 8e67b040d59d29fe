"""What hybrid models need beside the trials of the delta rule."""

from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.proof.compare import DTYPE, LARGE, compare, large_empty, remark
from vllm_npu_spec.proof.requests import Requests
from vllm_npu_spec.proof.trials.delta import delta
from vllm_npu_spec.proof.trials.trial import Load
from vllm_npu_spec.tools.check.probes.attention import by_slack_rows
from vllm_npu_spec.tools.check.probes.trials import DELTA


def large_states() -> str:
    """All requests and layers share one tensor, which is indexed as a whole."""

    def allocate(states: Tensor) -> Tensor:
        unused = 1 + LARGE // states[0].numel()
        return large_empty((unused + len(states), *states.shape[1:]), states.dtype)

    errors = []
    for dtype in {torch.float32, DTYPE}:
        sizes: dict[str, Any] = DELTA | {"state_dtype": str(dtype).removeprefix("torch.")}
        trial = delta(Load(DTYPE, 2, 4), **sizes, chunks=[2], allocate=allocate)
        errors.append(compare(trial.run, trial.want(), captured=False))
    return remark(*errors)


@by_slack_rows()
def wide_heads() -> str:
    """Of the attention layers between the delta nets. Ascend's pages disagree on this size."""
    mixed = Requests([1, 4, 70], [130, 260, 70], heads=12, head_size=256)
    decodes = Requests([4] * 3, [130, 4, 300], slack=3, heads=12, head_size=256)
    return remark(mixed.compare(), decodes.compare())
