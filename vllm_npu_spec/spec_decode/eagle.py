"""Heads that draft from the target's hidden states: Eagle, Eagle3 and MTP."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.attention.forward import Forward
from vllm_npu_spec.config.heads import aux_layers
from vllm_npu_spec.devices.graph import RoleParams
from vllm_npu_spec.spec_decode.proposer import Drafts, Proposer, Verified, best_token
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class EagleProposer(Proposer):
    """A head's row at position i pairs the hidden state at i with token i + 1."""

    model: VllmModule

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        spec = config.speculative_config
        if spec.uses_aux_hidden_states:
            if layers := aux_layers(spec):
                target.set_aux_hidden_state_layers(layers)
            else:
                set_eagle3_aux_hidden_state_layers(target, spec)
        self.model = load_eagle_model(target, config)
        self.forward = Forward(self.model, "draft", config, rows)

    def propose(self, batch: Batch, verified: Verified, params: RoleParams) -> Drafts:
        # The first pass covers all of the target's positions, so that the head's cache is whole
        # even when every draft was accepted. Rejected rows come later, and causality hides them.
        features = verified.hidden
        if verified.aux:
            features = self.model.combine_hidden_states(torch.cat(verified.aux, -1))
        meta = self.forward.describe(batch, batch.layout, verified.start, batch.ends, params)
        tokens = self.forward.tokens(batch, meta, ahead=1)
        last = batch.layout.starts[:-1] + verified.last
        output, features = (x[last] for x in self.forward(meta, tokens, hidden_states=features))

        drafts = [self.best_token(output, features)] if batch.k else []
        computed = verified.computed
        for step in range(1, batch.k):
            ends = batch.ends.plus(step, more_slack=batch.k)
            meta = self.forward.describe(batch, batch.single, computed + (step - 1), ends, params)
            output, features = self.forward(meta, drafts[-1], hidden_states=features)
            drafts.append(self.best_token(output, features))
        return Drafts.full(drafts, computed)

    def best_token(self, output: Tensor, features: Tensor) -> Tensor:
        return best_token(self.model, self.model.logits_processor, self.model.lm_head, output)


class MtpProposer(EagleProposer):
    """The target's own multi-token prediction module, run once for each draft."""

    def best_token(self, output: Tensor, features: Tensor) -> Tensor:
        predictor = self.model.model
        (module, *_) = predictor.layers.values()
        # What the module feeds to its next pass is its normalised state.
        return best_token(self.model, predictor.logits_processor, module.shared_head.head, features)
