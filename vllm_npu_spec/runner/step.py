"""The step: verify, accept, draft. Eager mode calls it and graph mode replays it.

It is a function of the batch's static tensors and the rows, and reads nothing on the host.
T counts tokens, B requests, D decodes and N draws.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_npu_spec.attention.forward import Forward
from vllm_npu_spec.devices.graph import RoleParams
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.logprobs import Scores
from vllm_npu_spec.sampling.sampler import Sampler, Variant
from vllm_npu_spec.spec_decode.acceptance import SyntheticAcceptance, count_accepted
from vllm_npu_spec.spec_decode.proposer import Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class Outcome(NamedTuple):
    report: Tensor  # [N + 2 D] int64, for the host: tokens, drafts verified, drafts accepted
    scores: Scores | None
    nans: Tensor | None  # [N] int32: NaN logits of each draw, if they are counted
    verified: Verified
    emitting: Tensor  # [B]: the request's row, or the padding row in the middle of a prompt


@dataclass(frozen=True)
class Step:
    rows: Rows
    target: Forward
    sampler: Sampler
    proposer: Proposer | None
    synthetic: SyntheticAcceptance | None
    counts_nans: bool

    def __call__(self, batch: Batch, variant: Variant, params: RoleParams) -> Outcome:
        outcome = self.verify(batch, variant, params)
        self.draft(batch, outcome, params)
        return outcome

    def verify(self, batch: Batch, variant: Variant, params: RoleParams) -> Outcome:
        # The target runs on each request's last token and drafts, or on a chunk of its prompt.
        start = self.rows.computed[batch.rows]
        meta = self.target.describe(batch, batch.layout, start, batch.ends, params)
        inputs = self.target.tokens(batch, meta)
        output = self.target(meta, inputs)
        hidden, aux = output if isinstance(output, tuple) else (output, [])

        # It samples after every one of them, as though the drafts before were accepted.
        owner, offset = batch.sampled.owner, batch.sampled.offset
        positions = batch.at_sampled(meta.positions) + 1
        draws = Draws(batch.rows[owner], positions, offset, batch.k, self.rows.tokens)
        logits = self.target.model.compute_logits(batch.at_sampled(hidden))
        nans = logits.isnan().sum(-1, dtype=torch.int32) if self.counts_nans else None
        tokens, scores = self.sampler(logits, draws, variant)

        # The drafts that equal those samples stand, and the sample after them is the new token.
        tokens, limit, accepted = self._accept(batch, inputs, tokens, draws)
        last_draw = torch.nn.functional.pad(accepted, (0, batch.size - batch.num_decodes))
        last = batch.layout.lens - batch.sampled.lens + last_draw
        verified = Verified(start, last, hidden, aux)
        new_token = tokens[batch.sampled.starts[:-1] + last_draw]
        emitting = self.rows.advance(batch.rows, verified.computed, new_token)
        if variant is Variant.FULL:
            self.sampler.penalties.count(emitting[owner], tokens, offset <= last_draw[owner])
        return Outcome(torch.cat([tokens, limit, accepted]), scores, nans, verified, emitting)

    def draft(self, batch: Batch, outcome: Outcome, params: RoleParams) -> None:
        if self.proposer is not None:
            drafts = self.proposer.propose(batch, outcome.verified, params)
            self.rows.set_drafts(outcome.emitting, outcome.verified.computed, *drafts)

    def _accept(
        self, batch: Batch, inputs: Tensor, tokens: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tokens [N], and how many drafts each decode verified and accepted."""
        decodes, k = batch.num_decodes, batch.k
        end = decodes * (k + 1)
        limit = torch.minimum(batch.scheduled, self.rows.drafted[batch.rows])[:decodes].clamp(max=k)
        if not end or not k:
            return tokens, limit, limit
        drafts = inputs[:end].view(decodes, k + 1)[:, 1:]
        samples = tokens[:end].view(decodes, k + 1)[:, :-1]
        if self.synthetic is None:
            return tokens, limit, count_accepted(samples == drafts, limit)
        keys = self.sampler.choice.keys(draws)[: end : k + 1]
        accepted = count_accepted(self.synthetic.agrees(keys, k), limit)
        forced = torch.arange(k, device=tokens.device) < accepted[:, None]
        samples.copy_(torch.where(forced, drafts, samples))
        return tokens, limit, accepted
