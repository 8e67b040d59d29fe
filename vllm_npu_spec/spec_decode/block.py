"""Block drafters, DFlash, DFlash2 and DSpark: one pass makes all drafts. B counts segments."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.forward import Forward
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.models.heads.configs import (
    merge_block_keys,
    restore_architecture,
    use_trained_rope,
)
from vllm_npu_spec.models.heads.dflash2 import DFlash2Head, check_dflash2
from vllm_npu_spec.models.heads.eagle import aux_layers
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.span import Layout
from vllm_npu_spec.spec_decode.heads import HEAD_LACKS_WEIGHTS, check_head
from vllm_npu_spec.spec_decode.proposer import Drafting, Drafts, Proposer, Verified, best_tokens
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows

# The config keys of variants that are not built, each with the values that are served.
SERVED_VALUES = {
    "markov_head_type": (None, "vanilla"),
    "use_aux_hidden_state": (None, True),
    "attention_sink_bias": (None, False),
    "add_swa_attention_sink_bias": (None, False),
    "attention_value_scale": (None, 1),
}


class BlockProposer(Proposer):
    """A block is the new token and then mask tokens. It attends to the accepted text and itself.

    Either each mask predicts its own position, or every row predicts the position after it.
    """

    if_weights_missing = HEAD_LACKS_WEIGHTS
    model: VllmModule

    @classmethod
    def check(cls, config: VllmConfig) -> None:
        spec = config.speculative_config
        head = spec.draft_model_config
        restore_architecture(spec)
        merge_block_keys(head)
        use_trained_rope(spec)
        projectors = {"projector_type": (None, "dflash", spec.method)}
        for name, served in (SERVED_VALUES | projectors).items():
            if (value := getattr(head.hf_config, name, None)) not in served:
                raise ValueError(
                    f"vllm-npu-spec has no {spec.method} head with {name}={value!r}, so it cannot "
                    f"serve {head.model}. Use a head without that variant."
                )
        layers, mask = aux_layers(spec), getattr(head.hf_config, "mask_token_id", None)
        check_head(spec, layers)
        check_dflash2(head)
        for name, valid in (
            ("target_layer_ids", layers),
            ("mask_token_id", isinstance(mask, int) and 0 <= mask < head.get_vocab_size()),
        ):
            if not valid:
                raise ValueError(
                    f"The config.json of {head.model} has no valid {name}. Add the value that "
                    "the head was trained with."
                )
        if config.parallel_config.decode_context_parallel_size > 1:
            raise ValueError(
                f"vllm-npu-spec cannot run a {spec.method} head under decode context parallelism. "
                "Drop --decode-context-parallel-size, or use another speculative method."
            )

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        spec = config.speculative_config
        target.set_aux_hidden_state_layers(aux_layers(spec))
        self.model = load_eagle_model(target, config)
        self.forward = Forward(self.model, "draft", config, rows)
        self.forward.has_mrope = False  # Its context is rotated by plain positions.
        self._mask_token = spec.draft_model_config.hf_config.mask_token_id
        anchor_rows = int(not spec.speculator_config.sample_from_anchor)  # which predict nothing
        decisions = Decisions.of(config)
        # By k. A graph cannot upload a layout, so each batch takes the start of one of these.
        self._layouts = {
            k: Layout.of([anchor_rows + k] * decisions.most_segments, rows.device.upload)
            for k in decisions.draft_counts
            if k
        }

    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, graph_params: RoleParams
    ) -> Drafts:
        # Rejected tokens are stored too. The block overwrites them, and nothing past it is seen.
        state, computed, k = self.forward.state, verified.computed, drafting.num_drafts
        context = state.metadata(
            batch, batch.layout, verified.start, batch.seq_len_bounds, graph_params
        )
        self.model.store_context(torch.cat(verified.aux, -1), context)
        if not k:
            return Drafts.full([], computed)

        layout = self._layouts[k].head(batch.size)
        size = layout.host_lens[0]
        ends = batch.seq_len_bounds.plus(size, more_slack=batch.k)
        block = state.metadata(batch, layout, computed, ends, graph_params)
        tokens = self.forward.tokens(batch, block).where(layout.offset == 0, self._mask_token)
        hidden = self.forward(block, tokens).unflatten(0, (-1, size))[:, -k:].flatten(0, 1)
        positions = computed[:, None] + torch.arange(1, k + 1, device=computed.device)
        if isinstance(self.model, DFlash2Head):
            return Drafts.full(self._walk(drafting, hidden, positions, tokens[::size]), computed)
        if self.model.is_sequential:
            drafts = self._pick_in_order(drafting, hidden, positions, tokens[::size])
            return Drafts.full(drafts, computed)
        output_layer = self.model.logits_processor, self.model.lm_head
        picked = drafting.pick(self.model, *output_layer, hidden, positions.flatten())
        return Drafts(picked.view(-1, k), torch.full_like(computed, k))

    def _pick_in_order(
        self, drafting: Drafting, hidden: Tensor, positions: Tensor, new_tokens: Tensor
    ) -> list[Tensor]:
        """From `hidden` [B * k, width] and `positions` [B, k]. Each draft biases the next."""
        model, tokens = self.model, [new_tokens]
        logits = model.logits_processor(model.lm_head, hidden, skip_gather=True)
        columns = logits.unflatten(0, positions.shape).unbind(1)
        for column, at in zip(columns, positions.unbind(1), strict=True):
            biased = column + model.markov_bias(tokens[-1])
            tokens.append(drafting.pick_from_logits(model, model.lm_head, biased, at))
        return tokens[1:]

    def _walk(
        self, drafting: Drafting, hidden: Tensor, positions: Tensor, new_tokens: Tensor
    ) -> list[Tensor]:
        """As `_pick_in_order`, but each draft reorders only the next position's best tokens."""
        model, tokens = self.model, [new_tokens]
        logits = model.logits_processor(model.lm_head, hidden, skip_gather=True)
        best = best_tokens(logits, model.lm_head, model.num_candidates)
        columns = model.candidates(hidden, *best, positions.shape[1])
        for candidates, at in zip(columns, positions.unbind(1), strict=True):
            ranked, ids = model.rank(candidates, tokens[-1])
            tokens.append(drafting.pick_among(ranked, ids, at))
        return tokens[1:]
