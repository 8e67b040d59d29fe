"""Prompt logprobs, gathered over the chunks of a prefill. Such steps run eagerly."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.state.rows import Request

ROWS_AT_A_TIME = 256  # bounds the logits of a long prompt


class PromptLogprobs:
    """One request's prompt logprobs. The logits at position i score token i + 1."""

    def __init__(self, device: Device, step: Step, request: Request) -> None:
        self.device, self.step, self.request = device, step, request
        self._parts: list[Callable[[], list[np.ndarray]]] = []

    @staticmethod
    def wanted(request: Request) -> bool:
        """False after a preemption past the prompt, whose logprobs were returned already."""
        asked = request.sampling_params.prompt_logprobs is not None
        return asked and len(request.prefill) == request.prompt_len

    def add_chunk(self, hidden: Tensor) -> None:
        request, start = self.request, self.request.computed_bound
        end = min(start + len(hidden), request.prompt_len - 1)
        for first in range(
            max(start, request.sampling_params.prompt_logprob_start or 0), end, ROWS_AT_A_TIME
        ):
            last = min(first + ROWS_AT_A_TIME, end)
            logits = self.step.target.model.compute_logits(hidden[first - start : last - start])
            tokens = self.step.rows.tokens[request.row, first + 1 : last + 1].long()
            scores = self.step.sampler.logprobs.of_prompt(
                logits, tokens, request.sampling_params.prompt_logprobs
            )
            self._parts.append(self.device.copy_out(scores))

    def result(self) -> list[Tensor]:
        """The fields of `Scores`, or none for a prompt with nothing to score. Waits for them."""
        columns = zip(*(wait() for wait in self._parts), strict=True)
        return [torch.from_numpy(np.concatenate(column)) for column in columns]
