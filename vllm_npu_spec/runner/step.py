"""The step: verify, accept, draft. Eager mode calls it and graph mode replays it.

It is a function of the batch's static tensors and the rows, and reads nothing on the host.
T counts tokens, B segments, D the segments of k + 1 tokens, and N draws.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_npu_spec.cache.forward import Forward
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.logprobs import Scores
from vllm_npu_spec.sampling.sampler import Sampler
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.spec_decode.acceptance import SyntheticAcceptance, count_accepted
from vllm_npu_spec.spec_decode.proposer import Drafting, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class Outcome(NamedTuple):
    # [N + B + 2 D] int64, for the host: tokens, first positions, drafts verified, drafts accepted
    report: Tensor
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

    def __call__(
        self, batch: Batch, variant: Variant, graph_params: RoleParams, needs_drafts: bool = True
    ) -> Outcome:
        outcome = self.verify(batch, variant, graph_params)
        self.draft(batch, variant, outcome, graph_params, needs_drafts)
        return outcome

    def verify(self, batch: Batch, variant: Variant, graph_params: RoleParams) -> Outcome:
        # The target runs on each request's last token and drafts, or on a chunk of its prompt.
        start = self.rows.computed[batch.idx_mapping] + batch.tokens_before
        meta = self.target.state.metadata(
            batch, batch.layout, start, batch.seq_len_bounds, graph_params
        )
        inputs = self.target.tokens(batch, meta)
        output = self.target(meta, inputs)
        hidden, aux = output if isinstance(output, tuple) else (output, [])

        # It samples after every one of them, as though the drafts before were accepted.
        owner, offset, places = batch.sampled.segment, batch.sampled.offset, batch.logits_indices()
        positions = meta.positions[places] + 1
        draws = Draws(batch.idx_mapping[owner], positions, offset, batch.k, self.rows.tokens)
        logits = self.target.model.compute_logits(hidden.index_select(0, places))
        nans = logits.isnan().sum(-1, dtype=torch.int32) if self.counts_nans else None
        tokens, scores = self.sampler(logits, draws, variant)

        # The drafts that equal those samples stand, and the sample after them is the new token.
        tokens, limit, accepted = self._accept(batch, inputs, tokens, draws)
        last_draw = accepted
        if chunks := batch.size - batch.num_decodes:
            last_draw = torch.cat([accepted, accepted.new_zeros(chunks)])
        verified = Verified(start, batch.first_sampled + last_draw, hidden, aux)
        self.target.state.commit(meta, verified.last)
        new_token = tokens[batch.sampled.query_start_loc[:-1] + last_draw]
        emitting = self.rows.advance(batch.result_rows, verified.computed, new_token)
        if Variant.PROCESSORS in variant:
            following = Draws(emitting, verified.computed + 1, last_draw, batch.k, self.rows.tokens)
            self.sampler.commit(emitting[owner], tokens, offset <= last_draw[owner], following)
        ahead = batch.seq_len_bounds.device() - meta.span.seq_lens
        report = torch.cat([tokens, ahead, limit, accepted])
        return Outcome(report, scores, nans, verified, emitting)

    def draft(
        self,
        batch: Batch,
        variant: Variant,
        outcome: Outcome,
        graph_params: RoleParams,
        needs_drafts: bool,
    ) -> None:
        if self.proposer is None:
            return
        draw = partial(self.sampler.choice.draw_draft, batch.idx_mapping, variant)
        drafting = Drafting(batch.k * needs_drafts, draw if Variant.RANDOM in variant else None)
        drafts = self.proposer.propose(batch, outcome.verified, drafting, graph_params)
        self.rows.set_drafts(outcome.emitting, outcome.verified.computed, *drafts)

    def _accept(
        self, batch: Batch, inputs: Tensor, tokens: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tokens [N], and how many drafts each decode verified and accepted."""
        decodes, k = batch.num_decodes, batch.k
        end = decodes * (k + 1)
        limit = torch.minimum(batch.max_accepted, self.rows.drafted[batch.idx_mapping])
        limit = limit[:decodes].clamp(max=k)
        if not end or not k:
            return tokens, limit, limit
        drafts = inputs[:end].view(decodes, k + 1)[:, 1:]
        samples = tokens[:end].view(decodes, k + 1)[:, :-1]
        if self.synthetic is None:
            return tokens, limit, count_accepted(samples == drafts, limit)
        keys = self.sampler.choice.keys(draws.rows, draws.positions)[: end : k + 1]
        accepted = count_accepted(self.synthetic.agrees(keys, k), limit)
        forced = torch.arange(k, device=tokens.device) < accepted[:, None]
        samples.copy_(torch.where(forced, drafts, samples))
        return tokens, limit, accepted
