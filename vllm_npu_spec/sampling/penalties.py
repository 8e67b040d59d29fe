"""Repetition, frequency and presence penalties."""

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops import flat
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request

NEUTRAL = (1.0, 0.0, 0.0)
LARGEST = 1e18  # factor either way: 0 or infinity in float32 would turn a banned logit into NaN


def strengths(params: SamplingParams) -> tuple[float, float, float]:
    repetition = min(max(params.repetition_penalty, 1 / LARGEST), LARGEST)
    return repetition, params.frequency_penalty, params.presence_penalty


class Penalties:
    def __init__(self, device: Device, num_rows: int, vocab: int) -> None:
        self.device, self.vocab = device, vocab
        self.strengths = device.upload(np.tile(np.array(NEUTRAL, np.float32), (num_rows, 1)))
        self.in_prompt = device.zeros((num_rows, vocab), torch.bool)
        # Counts of the output's tokens, in floats: Ascend adds scattered integers slowly.
        self.counts = device.zeros((num_rows, vocab), torch.float32)

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return strengths(params) != NEUTRAL

    def admit(self, request: Request) -> None:
        copy_in, row = self.device.copy_in, request.row
        copy_in(self.strengths[row], np.array(strengths(request.sampling_params), np.float32))
        if self.applies(
            request.sampling_params
        ):  # With neutral strengths, stale counts do no harm.
            prompt, output = np.split(request.prefill, [request.prompt_len])
            prompt = prompt[prompt < self.vocab]  # A picture's placeholder may lie beyond.
            copy_in(self.in_prompt[row], np.bincount(prompt, minlength=self.vocab) > 0)
            copy_in(self.counts[row], np.bincount(output, minlength=self.vocab))

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        repetition, frequency, presence = self.strengths[draws.rows].split(1, -1)
        counts = self.counts.index_select(0, draws.rows)
        if draws.k:
            recent, is_draft = draws.drafts()
            flat.add(counts, draws.index, recent, is_draft.float())
        in_output = counts > 0
        seen = self.in_prompt.index_select(0, draws.rows).logical_or_(in_output)
        logits.mul_(torch.where(logits > 0, 1 / repetition, repetition).masked_fill_(~seen, 1))
        return logits.sub_(counts.mul_(frequency)).sub_(presence * in_output)

    def count(self, rows: Tensor, tokens: Tensor, kept: Tensor) -> None:
        """Add the draws [N] that became output."""
        flat.add(self.counts, rows, tokens, kept.float())
