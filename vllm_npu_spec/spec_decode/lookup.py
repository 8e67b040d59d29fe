"""Prompt lookup inside a drafter: where a match and the drafter differ, the likelier one drafts.

Which that is, a logistic regression learns on the device. The target settles each such contest that
it reaches, whichever side was drafted. B counts segments, D decodes, R rows and F features.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.spec_decode.matches import Match, Matches
from vllm_npu_spec.state.rows import Request, Rows

NGRAMS = 1, 2, 4
RIVALS = 8  # the drafter's best tokens, over which its probabilities are taken
# Of the match: that it is short, that it is long, that it is in the prompt, and that it is not.
# Of the copy: how rare a token it is, going by its id. Drafters know the rare ones least.
# Of the drafter: its belief in its own token, its doubt in that, and its belief in the copy.
# None is negative, and the weights start at 0. So a drafter that is never wrong is never overruled.
FEATURES = 8
SCORE, OWN, COPY = range(FEATURES, FEATURES + 3)  # in a contest's record, after the features
# A step of learning shrinks with the contests seen, up to so many. Then it follows the traffic.
MEMORY = 1000


class Contests:
    """Those of one step. They go on while a request's drafts follow its match."""

    def __init__(self, match: Match, prompt_len: Tensor, weights: Tensor, vocab: int) -> None:
        self._copies, self._weights = match.tokens, weights[:, None]
        ahead = torch.arange(match.tokens.shape[1], device=weights.device)
        length = (match.length[:, None] + ahead).clamp(min=1).float()
        in_prompt = (match.positions < prompt_len[:, None]).float()
        rarity = (match.tokens * (16 / vocab)).sqrt()
        of_match = [2 / length, length.log(), in_prompt, 1 - in_prompt, rarity]
        self._of_match = torch.stack(of_match, -1)
        self._follows = match.length[:, None] > 0
        self._done = 0
        self.records: list[Tensor] = []  # [B, n, F + 3] each

    def settle(self, own: Tensor, ranked: Tensor, ids: Tensor) -> Tensor:
        """The next n drafts [B * n], from the drafter's `own`, its falling logits and their ids."""
        own = own.view(len(self._copies), -1)
        these = slice(self._done, self._done + own.shape[1])
        self._done, copy = these.stop, self._copies[:, these]
        pair = torch.stack([own, copy], -1)
        rivals = ids[:, None, :RIVALS] == pair.view(-1, 2, 1)
        beliefs = (rivals * ranked[:, None, :RIVALS].float().softmax(-1)).sum(-1)
        in_own, in_copy = (2 * beliefs).view(pair.shape).split(1, -1)
        features = torch.cat([self._of_match[:, these], in_own, 2 - in_own, 2 * in_copy], -1)
        score = (features * self._weights).sum(-1)

        follows, keeps = self._follows, (score > 0) | (own == copy)
        if own.shape[1] > 1:
            departures = (~keeps).float()
            follows = follows & (departures.cumsum(1) == departures)
        self._follows = follows & keeps
        drafts = torch.where(self._follows, copy, own)
        self._follows = self._follows[:, -1:]
        record = torch.cat([features, score[..., None], pair.float()], -1)  # Ids stay exact.
        self.records.append(record * follows[..., None])
        return drafts.flatten()


class Lookup:
    def __init__(self, rows: Rows, vocab: int) -> None:
        self.rows, self.matches, device = rows, Matches(rows, NGRAMS), rows.device
        self.vocab, count = vocab, len(rows.tokens)
        # Greedy requests and those that sample have their own weights. [R, 2]: which a row is.
        self._kinds = device.zeros((count, 2), torch.float32)
        self.weights = device.zeros((2, FEATURES), torch.float32)
        self._seen = device.zeros((2, 1), torch.float32)
        # The contest behind each draft that a row holds, or zeros if there was none.
        self.records = device.zeros((count, rows.max_drafts, FEATURES + 3), torch.float32)

    def admit(self, request: Request) -> None:
        self.matches.admit(request)
        samples = bool(request.sampling_params.temperature)
        self.rows.device.copy_in(self._kinds[request.row], np.array([not samples, samples], "f4"))

    def begin(self, rows: Tensor, last: Tensor, gained: int, k: int) -> Contests | None:
        """For k drafts after the texts that end at `last` [B]."""
        match = self.matches.find(rows, last, gained, k)
        if not k:
            return None
        weights = (self._kinds.index_select(0, rows)[..., None] * self.weights).sum(1)
        return Contests(match, self.rows.prefill_len.index_select(0, rows), weights, self.vocab)

    def end(self, rows: Tensor, contests: Contests) -> None:
        records = torch.cat(contests.records, 1).nan_to_num(0, 0, 0)  # from a drafter's overflow
        missing = self.rows.max_drafts - records.shape[1]
        padded = F.pad(records, (0, 0, 0, missing)) if missing else records
        self.records.index_copy_(0, rows, padded)

    def learn(self, rows: Tensor, drawn: Tensor, verified: Tensor, accepted: Tensor) -> Tensor:
        """From the target's tokens [D, k]. Return [1]: how many accepted drafts were copies."""
        records = self.records.index_select(0, rows)[:, : drawn.shape[1]]
        place = torch.arange(drawn.shape[1], device=drawn.device)
        reached = place < torch.minimum(verified, accepted + 1)[:, None]
        own_won, copy_won = (records[..., OWN:] == drawn[..., None]).unbind(-1)
        decided, score = reached & (own_won != copy_won), records[..., SCORE]

        errors = (copy_won.float() - score.sigmoid()) * decided
        kinds = self._kinds.index_select(0, rows)[..., None]
        gradient = (kinds * (records[..., :FEATURES] * errors[..., None]).sum(1)[:, None]).sum(0)
        count = (kinds * decided.sum(1)[:, None, None]).sum(0)
        self._seen.add_(count).clamp_(max=MEMORY)
        self.weights += gradient / (2 + 2 * count + self._seen / 25)
        return (decided & copy_won & (score > 0)).sum()[None]
