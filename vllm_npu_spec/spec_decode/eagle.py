"""Heads that draft from the target's hidden states: Eagle and Eagle3."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.forward import Forward
from vllm_npu_spec.models.family import MissingWeights
from vllm_npu_spec.models.heads.configs import use_trained_rope
from vllm_npu_spec.models.heads.eagle import aux_layers
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.spec_decode.heads import HEAD_LACKS_WEIGHTS, check_head
from vllm_npu_spec.spec_decode.proposer import Drafting, Drafts, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class EagleProposer(Proposer):
    """A head's row at position i pairs the hidden state at i with token i + 1."""

    if_weights_missing = HEAD_LACKS_WEIGHTS
    model: VllmModule

    @classmethod
    def check(cls, config: VllmConfig) -> None:
        spec = config.speculative_config
        use_trained_rope(spec)
        check_head(spec, aux_layers(spec) if spec.uses_aux_hidden_states else ())

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        spec = config.speculative_config
        if spec.uses_aux_hidden_states:
            if layers := aux_layers(spec):
                target.set_aux_hidden_state_layers(layers)
            else:
                set_eagle3_aux_hidden_state_layers(target, spec)
        self.model = load_eagle_model(target, config)
        if spec.method == "eagle" and not hasattr(self.model, "lm_head"):
            raise MissingWeights("lm_head.weight")  # The target has none to share.
        self.forward = Forward(self.model, "draft", config, rows)

    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, graph_params: RoleParams
    ) -> Drafts:
        # The first pass covers all of the target's positions, so that the head's cache is whole
        # even when every draft was accepted. Rejected rows come later, and causality hides them.
        features = verified.hidden
        if verified.aux:
            features = self.model.combine_hidden_states(torch.cat(verified.aux, -1))
        meta = self.forward.state.metadata(
            batch, batch.layout, verified.start, batch.seq_len_bounds, graph_params
        )
        tokens = self.forward.tokens(batch, meta, ahead=1)
        last = batch.layout.query_start_loc[:-1] + verified.last
        output, features = (x[last] for x in self.forward(meta, tokens, hidden_states=features))

        drafts, computed, first_pass = list[Tensor](), verified.computed, (meta, last)
        for step in range(drafting.num_drafts):
            if step:
                ends, start = (
                    batch.seq_len_bounds.plus(step, more_slack=batch.k),
                    computed + (step - 1),
                )
                meta = self.forward.state.metadata(batch, batch.single, start, ends, graph_params)
                meta = replace(meta, first_pass=first_pass)
                output, features = self.forward(meta, drafts[-1], hidden_states=features)
            head = self.output_layer(output, features)
            drafts.append(drafting.pick(self.model, *head, computed + (step + 1)))
        return Drafts.full(drafts, computed)

    def output_layer(self, output: Tensor, features: Tensor) -> tuple[Any, Any, Tensor]:
        """The logits processor, the layer, and its input."""
        return self.model.logits_processor, self.model.lm_head, output
