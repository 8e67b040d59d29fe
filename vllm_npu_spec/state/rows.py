"""Each request's fixed row in device buffers. The device owns the truth; the host has bounds."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops import flat


@dataclass(slots=True)
class Request:
    """What the host knows of a request."""

    row: int
    sampling_params: SamplingParams
    prefill: np.ndarray  # the prompt and, after a preemption, the output so far
    prompt_len: int
    computed_bound: int  # exact during the prefill; later it counts unread drafts as accepted

    @property
    def prefill_left(self) -> int:
        """Prompt tokens to compute, before the current step. 0 or less for a decode."""
        return len(self.prefill) - self.computed_bound


class Rows:
    """R rows. The last is for padding: it has no blocks, so it writes to no cache."""

    # Only for a model that takes pictures.
    is_placeholder: Tensor | None = None  # [vocab] bool: the tokens that have stood for one
    rotary_offset: Tensor | None = None  # [R]: under M-RoPE, text's rotary position less its index

    def __init__(self, device: Device, max_requests: int, max_len: int, max_drafts: int) -> None:
        self.device = device
        self.padding, self.max_drafts = max_requests, max_drafts
        self._free = list(reversed(range(max_requests)))
        count = max_requests + 1
        # [R, length]: the prompt, the output, and then the drafts that the next step verifies.
        self.tokens = device.zeros((count, max_len + max_drafts + 2), torch.int32)
        # [R]: tokens in the target's cache. `tokens[row, computed]` is the next input.
        self.computed = device.zeros((count,), torch.int64)
        self.prefill_len = device.zeros((count,), torch.int64)
        self.drafted = device.zeros((count,), torch.int64)  # [R]: how many drafts are real

    def expect_pictures(self, vocab: int, has_mrope: bool) -> None:
        self.is_placeholder = self.device.zeros((vocab,), torch.bool)
        self.rotary_offset = torch.zeros_like(self.computed) if has_mrope else None

    def admit(
        self, sampling_params: SamplingParams, prefill: list[int], prompt_len: int, computed: int
    ) -> Request:
        request = Request(
            self._free.pop(), sampling_params, np.array(prefill, np.int32), prompt_len, computed
        )
        # A segment may reach past the prompt, and should not find the row's last owner there.
        padded = np.pad(request.prefill, (0, self.max_drafts + 2))
        if self.is_placeholder is not None:  # A placeholder's id may have no embedding.
            padded[padded >= len(self.is_placeholder)] = 0
        self.device.copy_in(self.tokens[request.row, : len(padded)], padded)
        self.computed[request.row].fill_(computed)
        self.prefill_len[request.row].fill_(len(prefill))
        self.drafted[request.row].zero_()
        return request

    def release(self, request: Request) -> None:
        self._free.append(request.row)

    def tighten(self, requests: Iterable[Request]) -> None:
        """Wait for the device, and make the host's bounds exact."""
        (computed,) = self.device.copy_out([self.computed])()
        for request in requests:
            request.computed_bound = int(computed[request.row])

    def advance(self, rows: Tensor, computed: Tensor, token: Tensor) -> Tensor:
        """Record a verified step, and return the rows that may take drafts.

        Accepted drafts are in place already, so only the last token is new. A request in the
        middle of its prompt samples nothing: its writes go to the padding row.
        """
        emitting = torch.where(computed >= self.prefill_len[rows], rows, self.padding)
        flat.write(self.tokens, emitting, computed, token)
        self.computed.index_copy_(0, rows, computed)
        self.computed[self.padding].zero_()
        return emitting

    def set_drafts(self, rows: Tensor, computed: Tensor, drafts: Tensor, count: Tensor) -> None:
        """`drafts` is [B, k]; the first `count` of a row are real."""
        after = torch.arange(1, drafts.shape[1] + 1, device=drafts.device)
        flat.write(self.tokens, rows[:, None], computed[:, None] + after, drafts)
        self.drafted.index_copy_(0, rows, count)

    def read_drafts(self, rows: list[int], k: int) -> list[list[int]]:
        """Waits for the device."""
        index = self.device.upload(np.array(rows))
        after = torch.arange(1, k + 1, device=index.device)
        drafts = flat.read(self.tokens, index[:, None], self.computed[index, None] + after)
        ids, counts = self.device.copy_out([drafts, self.drafted[index]])()
        return [row[:count] for row, count in zip(ids.tolist(), counts.tolist(), strict=True)]
