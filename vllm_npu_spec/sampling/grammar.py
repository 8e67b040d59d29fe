"""Structured output: the scheduler's bitmasks, one for each draw."""

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request


class Grammar:
    def __init__(self, device: Device, num_rows: int, vocab: int, max_drafts: int) -> None:
        self.device, self.masks_per_request = device, max_drafts + 1
        self.masks = device.zeros((num_rows * (max_drafts + 1), -(-vocab // 32)), torch.int32)
        self.structured = device.zeros((num_rows,), torch.bool)
        self._bits = device.upload((1 << np.arange(32)).astype(np.int32))

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.structured_outputs is not None

    def admit(self, request: Request) -> None:
        self.structured[request.row].fill_(self.applies(request.params))

    def set_masks(
        self, draws_by_request: dict[str, int], ids: list[str], bitmask: np.ndarray | None
    ) -> None:
        """`bitmask` has a full set of rows for each of `ids`, however many the step verifies."""
        masks = np.full((sum(draws_by_request.values()), self.masks.shape[1]), -1, np.int32)
        sources = {request_id: i * self.masks_per_request for i, request_id in enumerate(ids)}
        first = 0
        for request_id, count in draws_by_request.items():
            if bitmask is not None and (source := sources.get(request_id)) is not None:
                rows = bitmask[source : source + count, : masks.shape[1]]
                masks[first : first + count, : rows.shape[1]] = rows
            first += count
        self.device.copy_in(self.masks[: len(masks)], masks)

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        num_draws, vocab = logits.shape
        banned = ((self.masks[:num_draws, :, None] & self._bits) == 0).flatten(1)[:, :vocab]
        return logits.masked_fill(banned & self.structured[draws.rows, None], -torch.inf)

    def fail_dead_ends(self, tokens: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        """Where other options ban all that the grammar allows, draw a token that it does not.

        The scheduler then ends that request with an error, which a worker has no other way to do.
        """
        masks, vocab = self.masks[: len(tokens)], logits.shape[1]
        word = (masks != -1).float().argmax(-1, keepdim=True)
        bit = ((masks.gather(1, word) & self._bits) == 0).float().argmax(-1)
        dead = (logits.gather(1, tokens[:, None])[:, 0] == -torch.inf) & self.structured[draws.rows]
        return torch.where(dead, (word[:, 0] * 32 + bit).clamp(max=vocab - 1), tokens)
