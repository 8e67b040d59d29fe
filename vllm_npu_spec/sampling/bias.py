"""Logit bias and allowed token ids: one fixed offset for each row and token."""

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request

LARGEST = 1e18  # After the penalties and the temperature, a logit must still be a finite float32.


class Bias:
    def __init__(self, device: Device, num_rows: int, vocab: int) -> None:
        self.device = device
        self.offsets = device.zeros((num_rows, vocab), torch.float32)

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return bool(params.logit_bias or params.allowed_token_ids)

    def admit(self, request: Request) -> None:
        params, row = request.sampling_params, self.offsets[request.row]
        if not self.applies(params):
            row.zero_()
            return
        offsets = np.full(len(row), -np.inf if params.allowed_token_ids else 0, np.float32)
        offsets[params.allowed_token_ids or []] = 0
        for token, bias in (params.logit_bias or {}).items():
            offsets[token] += min(max(bias, -LARGEST), LARGEST)
        self.device.copy_in(row, offsets)

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        """Gives a float32 copy, which the later processors change in place."""
        return self.offsets.index_select(0, draws.rows).add_(logits)
