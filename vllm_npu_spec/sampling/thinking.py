"""The thinking budget: after so many tokens of reasoning, force the tokens that end it."""

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops import flat
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.grammar import Grammar
from vllm_npu_spec.sampling.markers import Marker, read_markers
from vllm_npu_spec.state.rows import Request

NEVER = 1 << 40
ANY_TOKEN = -1


class ThinkingBudget:
    """A thought runs from the text's last start marker, even one in the prompt, as in vLLM.

    It ends where it ends for the reasoning parser. Inside a tool call of the output, a start marker
    is only part of an argument.

    A row's deadline is the position from which the ending is forced. A draw needs only what its row
    has stored, and the markers among this step's tokens.
    """

    def __init__(self, device: Device, num_rows: int, config: VllmConfig, grammar: Grammar) -> None:
        self._grammar = grammar
        markers, self._no_token = read_markers(config), config.model_config.get_vocab_size()
        kinds = [markers.starts, markers.ends + markers.call_starts]
        kinds += [markers.call_starts, markers.call_ends, markers.turn_ends]
        bounds = np.cumsum([0, *map(len, kinds)]).tolist()
        self._kinds = list(map(slice, bounds, bounds[1:]))  # each kind's part of the n markers
        self._has_calls = bool(markers.call_starts)
        self._host_fits = _fits([each for kind in kinds for each in kind], self._no_token)
        self._marker_width = self._host_fits.shape[1]
        self.fits = device.upload(self._host_fits.reshape(-1, bounds[-1]))

        ending = config.reasoning_config.reasoning_end_token_ids  # A phrase may precede the marker.
        self._width = max(self._marker_width, len(ending))
        self.ending = device.upload(np.array(ending))
        prefixes = [[ANY_TOKEN] * (self._width - n) + ending[:n] for n in range(len(ending))]
        self.prefixes = device.upload(np.array(prefixes, np.int32))
        self.budgets = device.upload(np.full(num_rows, NEVER))  # [R] int64
        self.deadlines = device.upload(np.full(num_rows, NEVER))  # [R] int64
        self.in_call = device.zeros((num_rows,), torch.int64)  # [R]: 0 or 1

    @staticmethod
    def applies(params: SamplingParams) -> bool:
        return params.thinking_token_budget is not None

    def admit(self, request: Request) -> None:
        budget, deadline, in_call = NEVER, NEVER, False
        if self.applies(request.sampling_params):
            budget = min(request.sampling_params.thinking_token_budget, NEVER)
            opened, in_call = self._read_prefill(request)
            deadline = opened + budget
        self.budgets[request.row].fill_(budget)
        self.deadlines[request.row].fill_(deadline)
        self.in_call[request.row].fill_(int(in_call))

    def _read_prefill(self, request: Request) -> tuple[int, bool]:
        """Where its open thought begins, and whether it ends inside a tool call."""
        text, width = request.prefill.clip(max=self._no_token), self._marker_width
        padded = np.pad(text, (width - 1, 0), constant_values=self._no_token)
        found = np.ones((len(text), self._host_fits.shape[2]), bool)
        for place in range(width):
            found &= self._host_fits[padded[place : place + len(text)], place]
        flags = np.stack([found[:, kind].any(1) for kind in self._kinds], 1)
        opened, in_call = NEVER, False
        for position in np.flatnonzero(flags.any(1)).tolist():
            start, end, call_start, call_end, turn_end = flags[position].tolist()
            in_prompt = position < request.prompt_len
            # A template may describe a call without closing it, so a prompt's calls do not count.
            if self._has_calls and not in_prompt and (call_start or call_end):
                in_call = call_start
            if end or (turn_end and in_prompt):
                opened = NEVER
            elif start and not in_call:
                opened = position + 1
        return opened, in_call

    def apply(self, logits: Tensor, draws: Draws) -> Tensor:
        tails = self._tails(draws)
        due = draws.positions >= self._advance(draws, tails, draws.drafts_before)[0]
        # Go on from the longest part of the ending that the text already ends in.
        begun = ((tails[:, -1:] == self.prefixes) | (self.prefixes == ANY_TOKEN)).all(-1)
        forced = self.ending[_last_true(begun) - 1, None]
        logit = flat.read(logits, draws.index, forced).masked_fill(due[:, None], 0)
        flat.write(logits.masked_fill_(due[:, None], -torch.inf), draws.index, forced, logit)
        return logits

    def commit(self, following: Draws) -> None:
        """`following` has one draw for each segment: the one after its new token."""
        num_new = following.drafts_before + 1
        deadlines, in_call = self._advance(following, self._tails(following), num_new)
        self.deadlines.index_copy_(0, following.rows, deadlines)
        self.in_call.index_copy_(0, following.rows, in_call)

    def _tails(self, draws: Draws) -> Tensor:
        """[N, k + 1, width]: the text that ends k tokens before each draw, and so on to 0."""
        distance = torch.arange(draws.k + self._width, 0, -1, device=draws.rows.device)
        text = draws.previous(distance).clamp(0, self._no_token)
        text = text.where(distance <= draws.positions[:, None], self._no_token)
        return text.unfold(1, self._width, 1)

    def _advance(self, draws: Draws, tails: Tensor, num_new: Tensor) -> tuple[Tensor, Tensor]:
        """Each draw's deadline and `in_call`. Its row has not counted the last `num_new` tokens."""
        width, device = self._marker_width, tails.device
        places = tails[..., -width:].long() * width + torch.arange(width, device=device)
        found = self.fits.index_select(0, places.flatten()).view(*places.shape, -1).all(2)
        back = torch.arange(draws.k, -1, -1, device=device)
        found = found & (back < num_new[:, None])[..., None]  # [N, k + 1, n]
        starts, ends, call_starts, call_ends, _ = (found[..., kind] for kind in self._kinds)
        opens, in_call = starts.any(-1), self.in_call[draws.rows]
        if self._has_calls:
            so_far = back[:, None] <= back  # [k + 1, k + 1]: for each tail, it and those before it
            entered = _last_true(call_starts.any(-1)[:, None] & so_far)
            left = _last_true(call_ends.any(-1)[:, None] & so_far)
            inside = torch.where(entered + left > 0, entered >= left, in_call[:, None] > 0)
            opens, in_call = opens & ~inside, inside[:, -1].long()
        opened, closed = _last_true(opens), _last_true(ends.any(-1))
        deadline = draws.positions - (draws.k + 1) + opened + self.budgets[draws.rows]
        earlier = self.deadlines[draws.rows].where(closed == 0, NEVER)
        return torch.where(opened > closed, deadline, earlier), in_call


def _fits(markers: list[Marker], vocab: int) -> np.ndarray:
    """[vocab + 1, width, n] bool: may a token stand at a place of a marker?

    The markers are aligned at their ends. The last row is for the places before a text's start.
    """
    width = max(map(len, markers))
    fits = np.zeros((vocab + 1, width, len(markers)), bool)
    for index, marker in enumerate(markers):
        fits[:, : width - len(marker), index] = True
        for place, tokens in enumerate(marker, width - len(marker)):
            fits[[token for token in tokens if token < vocab], place, index] = True
    return fits


def _last_true(flags: Tensor) -> Tensor:
    """int64: the place of the last true flag along the last axis, counted from 1; 0 for none."""
    places = torch.arange(1, flags.shape[-1] + 1, dtype=torch.float32, device=flags.device)
    return (flags * places).amax(-1).long()
