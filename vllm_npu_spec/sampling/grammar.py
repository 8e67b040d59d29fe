"""Structured output: the scheduler's bitmasks, one for each draw."""

import numpy as np
import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request


class Grammar:
    def __init__(
        self, device: Device, num_rows: int, num_segments: int, vocab: int, max_drafts: int
    ) -> None:
        self.device, self.masks_per_request = device, max_drafts + 1
        self.masks = device.zeros((num_segments * (max_drafts + 1), -(-vocab // 32)), torch.int32)
        self.structured = device.zeros((num_rows,), torch.bool)
        self._bits = device.upload((1 << np.arange(32)).astype(np.int32))

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.structured_outputs is not None

    def admit(self, request: Request) -> None:
        self.structured[request.row].fill_(self.applies(request.sampling_params))

    def set_masks(
        self, draws: dict[str, range], ids: list[str], bitmask: np.ndarray | None
    ) -> None:
        """`draws` has those of each request with a grammar, in the order of the batch.

        `bitmask` has a full set of rows for each of `ids`, however many the step verifies.
        """
        *_, last = draws.values()
        masks = np.full((last.stop, self.masks.shape[1]), -1, np.int32)
        for index, request_id in enumerate(ids):
            if bitmask is not None and (own := draws.get(request_id)):
                rows = bitmask[index * self.masks_per_request :][: len(own), : masks.shape[1]]
                masks[own.start : own.stop, : rows.shape[1]] = rows
        self.device.copy_in(self.masks[: len(masks)], masks)

    def _masks_of(self, draws: Draws) -> Tensor:
        masks = self.masks[draws.first : draws.first + len(draws.rows)]
        return masks.masked_fill(~self.structured[draws.rows, None], -1)

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        banned = (self._masks_of(draws)[:, :, None] & self._bits) == 0
        return logits.masked_fill(banned.flatten(1)[:, : logits.shape[1]], -torch.inf)

    def fail_dead_ends(self, tokens: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        """Where other options ban all that the grammar allows, draw a token that it does not.

        The scheduler then ends that request with an error, which a worker has no other way to do.
        """
        masks, vocab = self._masks_of(draws), logits.shape[1]
        word = (masks != -1).float().argmax(-1, keepdim=True)
        bit = ((masks.gather(1, word) & self._bits) == 0).float().argmax(-1)
        dead = (logits.gather(1, tokens[:, None])[:, 0] == -torch.inf) & self.structured[draws.rows]
        return torch.where(dead, (word[:, 0] * 32 + bit).clamp(max=vocab - 1), tokens)
