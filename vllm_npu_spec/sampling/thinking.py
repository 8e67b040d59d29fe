"""The thinking budget: after so many tokens of reasoning, force the tokens that end it."""

import numpy as np
import torch
from torch import Tensor
from vllm.config import ReasoningConfig
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices import lookup
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.state.rows import Request

NEVER = 1 << 40
NO_TOKEN, ANY_TOKEN = -1, -2


class ThinkingBudget:
    """As in vLLM, reasoning runs from the text's last start marker, even one in the prompt.

    A row's deadline is the position from which the ending is forced. It follows from the last
    marker alone, so a draw needs only the stored deadline and the markers among this step's tokens.
    """

    def __init__(self, device: Device, num_rows: int, config: ReasoningConfig) -> None:
        ending = config.reasoning_end_token_ids  # It may have a phrase before the model's marker.
        self._markers = [config.reasoning_start_token_ids, config.natural_reasoning_end_token_ids]
        if not _last_end(np.array(ending), self._markers[1]):  # It would be forced over and over.
            self._markers.append(ending)
        self._width = max(map(len, (*self._markers, ending)))
        self.markers = device.upload(self._patterns(self._markers))  # the start, then the ends
        self.ending = device.upload(np.array(ending))
        self.prefixes = device.upload(self._patterns([ending[:n] for n in range(len(ending))]))
        self.budgets = device.upload(np.full(num_rows, NEVER))  # [R] int64
        self.deadlines = device.upload(np.full(num_rows, NEVER))  # [R] int64

    def _patterns(self, sequences: list[list[int]]) -> np.ndarray:
        """[n, width] int32, aligned at their ends."""
        padded = [[ANY_TOKEN] * (self._width - len(each)) + each for each in sequences]
        return np.array(padded, np.int32)

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.thinking_token_budget is not None

    def admit(self, request: Request) -> None:
        budget = deadline = NEVER
        if self.applies(request.params):
            budget = min(request.params.thinking_token_budget, NEVER)
            opened, *closed = (_last_end(request.prefill, marker) for marker in self._markers)
            if opened > max(closed):
                deadline = opened + budget
        self.budgets[request.row].fill_(budget)
        self.deadlines[request.row].fill_(deadline)

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        tails = self._tails(draws)
        due = draws.positions >= self._deadlines(draws, tails)
        # Go on from the longest part of the ending that the text already ends in.
        forced = self.ending[_last_true(_matches(tails[:, -1], self.prefixes)) - 1, None]
        logit = lookup.read(logits, draws.index, forced).masked_fill(due[:, None], 0)
        lookup.write(logits.masked_fill_(due[:, None], -torch.inf), draws.index, forced, logit)
        return logits

    def commit(self, following: Draws) -> None:
        """`following` has one draw for each slot: the one after its new token."""
        deadlines = self._deadlines(following, self._tails(following))
        self.deadlines.index_copy_(0, following.rows, deadlines)

    def _tails(self, draws: Draws) -> Tensor:
        """[N, k + 1, width]: the text that ends k tokens before each draw, and so on to 0."""
        distance = torch.arange(draws.k + self._width, 0, -1, device=draws.rows.device)
        text = draws.previous(distance).masked_fill(distance > draws.positions[:, None], NO_TOKEN)
        return text.unfold(1, self._width, 1)

    def _deadlines(self, draws: Draws, tails: Tensor) -> Tensor:
        found = _matches(tails, self.markers)
        opened, closed = _last_true(found[..., 0]), _last_true(found[..., 1:].any(-1))
        thinking_from = draws.positions - (draws.k + 1) + opened
        earlier = self.deadlines[draws.rows].masked_fill(closed > 0, NEVER)
        return torch.where(opened > closed, thinking_from + self.budgets[draws.rows], earlier)


def _matches(tails: Tensor, patterns: Tensor) -> Tensor:
    """[..., n] from `tails` [..., width] and `patterns` [n, width]."""
    return ((tails[..., None, :] == patterns) | (patterns == ANY_TOKEN)).all(-1)


def _last_true(flags: Tensor) -> Tensor:
    """[N] int64: the place of each row's last true flag, counted from 1; 0 if it has none."""
    places = torch.arange(1, flags.shape[1] + 1, dtype=torch.float32, device=flags.device)
    return (flags * places).amax(1).long()


def _last_end(text: np.ndarray, marker: list[int]) -> int:
    """The position after the text's last `marker`; 0 if it has none."""
    if len(text) < len(marker):
        return 0
    windows = np.lib.stride_tricks.sliding_window_view(text, len(marker))
    starts = np.flatnonzero((windows == marker).all(1))
    return int(starts[-1]) + len(marker) if len(starts) else 0
