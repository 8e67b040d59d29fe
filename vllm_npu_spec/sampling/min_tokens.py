"""Min tokens: no stop token until the output is long enough."""

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request


class MinTokens:
    def __init__(self, device: Device, num_rows: int, vocab: int) -> None:
        self.device = device
        self.stops = device.zeros((num_rows, vocab), torch.bool)
        self.first_stop = device.zeros((num_rows,), torch.int64)  # the first position for one

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.min_tokens > 0

    def admit(self, request: Request) -> None:
        params, row = request.sampling_params, self.stops[request.row]
        self.first_stop[request.row].fill_(min(request.prompt_len + params.min_tokens, 2**62))
        if self.applies(params):
            self.device.copy_in(row, np.isin(np.arange(len(row)), list(params.all_stop_token_ids)))

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        early = draws.positions < self.first_stop[draws.rows]
        banned = self.stops.index_select(0, draws.rows).logical_and_(early[:, None])
        # A finished grammar allows nothing but a stop, and then the stop stands.
        others = logits.masked_fill(banned, -torch.inf).amax(-1, keepdim=True) > -torch.inf
        return logits.masked_fill_(banned.logical_and_(others), -torch.inf)
