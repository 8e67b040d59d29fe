"""Prompt lookup inside a drafter: where a match and the drafter differ, the likelier one drafts.

Which that is, a logistic regression learns on the device. The target settles each such contest that
it reaches, whichever side was drafted. B counts segments, and D decodes.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.lookup import FEATURES, Match, Trust
from vllm_npu_spec.spec_decode.matches import Matches
from vllm_npu_spec.state.rows import Request, Rows

NGRAMS = 1, 2, 4


class Contests:
    """Those of one step. They go on while a request's drafts follow its match."""

    def __init__(self, lookup: "Lookup", rows: Tensor, match: Match) -> None:
        self._kernels, self._copies = lookup.kernels, match.tokens
        self._of_match, self._weights, self._follows = lookup.kernels.describe(
            lookup.trust, rows, match, lookup.rows.prefill_len, lookup.vocab
        )
        self._done = 0
        self.records: list[Tensor] = []

    def settle(self, own: Tensor, ranked: Tensor, ids: Tensor) -> Tensor:
        """The next n drafts [B * n], from the drafter's `own`, its falling logits and their ids."""
        own = own.view(len(self._copies), -1)
        these = slice(self._done, self._done + own.shape[1])
        self._done, copy, of_match = these.stop, self._copies[:, these], self._of_match[:, these]
        drafts, record, self._follows = self._kernels.settle(
            own, copy, ranked, ids, of_match, self._weights, self._follows
        )
        self.records.append(record)
        return drafts.flatten()


class Lookup:
    def __init__(self, rows: Rows, vocab: int) -> None:
        self.rows, self.matches, device = rows, Matches(rows, NGRAMS), rows.device
        self.kernels, self.vocab, count = device.kernels.lookup, vocab, len(rows.tokens)
        shapes = (2, FEATURES), (2, 1), (count, 2), (count, rows.max_drafts, FEATURES + 3)
        self.trust = Trust(*(device.zeros(shape, torch.float32) for shape in shapes))

    def admit(self, request: Request) -> None:
        self.matches.admit(request)
        samples = bool(request.sampling_params.temperature)
        kind = np.array([not samples, samples], np.float32)
        self.rows.device.copy_in(self.trust.kinds[request.row], kind)

    def begin(self, rows: Tensor, last: Tensor, gained: int, k: int) -> Contests | None:
        """For k drafts after the texts that end at `last` [B]."""
        match = self.matches.find(rows, last, gained, k)
        return Contests(self, rows, match) if k else None

    def end(self, rows: Tensor, contests: Contests) -> None:
        records = torch.cat(contests.records, 1).nan_to_num(0, 0, 0)  # from a drafter's overflow
        missing = self.rows.max_drafts - records.shape[1]
        padded = F.pad(records, (0, 0, 0, missing)) if missing else records
        self.trust.records.index_copy_(0, rows, padded)

    def learn(self, rows: Tensor, drawn: Tensor, verified: Tensor, accepted: Tensor) -> Tensor:
        """From the target's tokens [D, k]. Return [1]: how many accepted drafts were copies."""
        return self.kernels.learn(self.trust, rows, drawn, verified, accepted)
