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
from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.layers.moe import routes_of
from vllm_npu_spec.lora.slots import Slots
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.logprobs import Scores
from vllm_npu_spec.sampling.sampler import Sampler
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.spec_decode.acceptance import SyntheticAcceptance, count_accepted
from vllm_npu_spec.spec_decode.lookup import Lookup
from vllm_npu_spec.spec_decode.proposer import Drafting, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class Outcome(NamedTuple):
    # [N + B + 2 D] int64, for the host: the tokens drawn, how far each length was below its
    # bound, and the drafts verified and accepted. With lookup, then how many of those it copied.
    report: Tensor
    scores: Scores | None
    nans: Tensor | None  # [N] int32: NaN logits of each draw, if they are counted
    verified: Verified
    routes: Tensor | None  # [T, MoE layers, top_k]: each token's experts, if they are returned


@dataclass(frozen=True)
class Step:
    rows: Rows
    cache: Cache
    target: Forward
    sampler: Sampler
    proposer: Proposer | None
    lookup: Lookup | None
    adapters: Slots | None  # The target's layers read them.
    synthetic: SyntheticAcceptance | None
    counts_nans: bool

    def __call__(
        self, batch: Batch, variant: Variant, graph_params: RoleParams, needs_drafts: bool = True
    ) -> Outcome:
        outcome = self.verify(batch, variant, graph_params)
        self.draft(batch, variant, outcome, graph_params, needs_drafts)
        return outcome

    def verify(self, batch: Batch, variant: Variant, graph_params: RoleParams) -> Outcome:
        rows, target = self.rows, self.target

        # 1. Run the target. A segment is a request's last token and drafts, or part of a prompt.
        start = rows.computed[batch.idx_mapping] + batch.tokens_before  # [B]: its first position
        meta = target.state.metadata(batch, batch.layout, start, batch.seq_len_bounds, graph_params)
        input_ids = target.tokens(batch, meta)  # [T]
        output = target(meta, input_ids)
        hidden, aux_hidden = output if isinstance(output, tuple) else (output, [])

        # 2. Draw a token after each of a decode's k + 1, as though the drafts before were accepted.
        logits_indices = batch.logits_indices()  # [N], into the T tokens
        segment, drafts_before = batch.sampled.segment, batch.sampled.offset  # [N] each
        positions = meta.positions[logits_indices] + 1
        draws = Draws(batch.idx_mapping[segment], positions, drafts_before, batch.k, rows.tokens)
        logits = target.model.compute_logits(hidden.index_select(0, logits_indices))
        nans = logits.isnan().sum(-1, dtype=torch.int32) if self.counts_nans else None
        drawn, scores = self.sampler(logits, draws, variant)

        # 3. Drafts stand while they equal those draws, and the draw after them is the new token.
        drawn, num_verified, num_accepted = self._accept(batch, input_ids, drawn, draws)
        last_draw = num_accepted  # [B]: which of its segment's draws that is
        if num_chunks := batch.size - batch.num_decodes:  # An eager chunk has only one.
            last_draw = torch.cat([num_accepted, num_accepted.new_zeros(num_chunks)])
        new_token = drawn[batch.sampled.query_start_loc[:-1] + last_draw]

        # 4. Keep what stands: in recurrent state, in the rows, and in the sampler's counts.
        last = batch.first_sampled + last_draw
        computed = start + last + 1
        target.state.commit(meta, last)
        emitting = rows.advance(batch.result_rows, computed, new_token)
        if Variant.PROCESSORS in variant:
            stands = drafts_before <= last_draw[segment]
            following = Draws(emitting, computed + 1, last_draw, batch.k, rows.tokens)
            self.sampler.commit(emitting[segment], drawn, stands, following)

        ahead = meta.span.seq_len_bounds.device() - meta.span.seq_lens
        report = [drawn, ahead, num_verified, num_accepted]
        if self.lookup and (decodes := batch.num_decodes) and batch.k:
            samples = drawn[: decodes * (batch.k + 1)].view(decodes, -1)[:, :-1]
            decoding = batch.idx_mapping[:decodes]
            report.append(self.lookup.learn(decoding, samples, num_verified, num_accepted))
        verified = Verified(start, last, computed, emitting, hidden, aux_hidden)
        return Outcome(torch.cat(report), scores, nans, verified, routes_of(meta))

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
        verified, lookup, k = outcome.verified, self.lookup, batch.k * needs_drafts
        rows, computed = verified.emitting, verified.computed
        draw = partial(self.sampler.choice.draw_draft, batch.idx_mapping, variant)
        contests = lookup.begin(rows, computed, batch.k + 1, k) if lookup else None
        drafting = Drafting(k, draw if Variant.RANDOM in variant else None, contests)
        drafts = self.proposer.propose(batch, verified, drafting, graph_params)
        self.rows.set_drafts(rows, computed, *drafts)
        if lookup and contests:
            lookup.end(rows, contests)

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
