"""A small language model as the drafter."""

from copy import copy

from torch import Tensor
from vllm.config import VllmConfig, replace
from vllm.config.aux_output import AuxOutputConfig
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.forward import Forward
from vllm_npu_spec.models.checks import check_architecture, is_listed
from vllm_npu_spec.models.registry import HEADS
from vllm_npu_spec.models.standard import check_layers
from vllm_npu_spec.models.towers import turn_media_off
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.spec_decode.fitting import on_drafter_ranks
from vllm_npu_spec.spec_decode.proposer import Drafting, Drafts, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class DraftModelProposer(Proposer):
    extra_rows = 1  # the new token, in the first pass
    model: VllmModule

    @classmethod
    def check(cls, config: VllmConfig) -> None:
        draft = config.speculative_config.draft_model_config
        # vLLM takes any draft checkpoint of Qwen3.5 for its MTP module, which is not hybrid.
        if "linear_attention" in (getattr(draft.hf_text_config, "layer_types", None) or ()):
            raise ValueError(
                f"vllm-npu-spec cannot roll back a draft model's recurrent state, so {draft.model} "
                "cannot draft. Use mtp, a head, ngram, or a draft model that has only attention."
            )
        if draft.architecture in HEADS["mtp"]:
            raise ValueError(
                f"vLLM takes {draft.model} for its MTP module, so it cannot be a draft model. Use "
                "the method mtp, or a draft model of another family."
            )
        for method in (name for name, known in HEADS.items() if draft.architecture in known):
            raise ValueError(
                f'{draft.model} is a head, not a draft model. Set "method": "{method}" in the '
                "speculative config."
            )
        check_architecture(draft)
        turn_media_off(draft)

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        draft = config.speculative_config.draft_model_config
        of_target_alone = {"quant_config": None, "aux_output_config": AuxOutputConfig()}
        own = replace(on_drafter_ranks(config), model_config=draft, **of_target_alone)
        # vLLM's layers look here for a window that all of them have, and would find the target's.
        own.cache_config = copy(own.cache_config)
        by_layer = getattr(draft.hf_text_config, "layer_types", None)
        own.cache_config.sliding_window = None if by_layer else draft.get_sliding_window()
        self.model = get_model(
            vllm_config=own,
            prefix="draft_model",
            load_config=get_draft_load_config(config),
        )
        check_layers(self.model, draft, config)
        self.plain_head = is_listed(draft) and hasattr(self.model, "lm_head")
        self.forward = Forward(self.model, "draft", config, rows)
        self.forward.has_mrope = False  # It sees a picture as a run of placeholders.

    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, graph_params: RoleParams
    ) -> Drafts:
        # One token more than the target saw: the new one, which may follow k accepted drafts.
        ends = batch.seq_len_bounds.plus(1)
        meta = self.forward.state.metadata(
            batch, batch.extended, verified.start, ends, graph_params
        )
        hidden = self.forward(meta, self.forward.tokens(batch, meta))
        hidden = hidden[batch.extended.query_start_loc[:-1] + verified.last + 1]

        drafts, computed = list[Tensor](), verified.computed
        for step in range(drafting.num_drafts):
            if step:
                later = ends.plus(step, more_slack=batch.k)
                meta = self.forward.state.metadata(
                    batch, batch.single, computed + step, later, graph_params
                )
                hidden = self.forward(meta, drafts[-1])
            drafts.append(self._pick(drafting, hidden, computed + (step + 1)))
        return Drafts.full(drafts, computed)

    def _pick(self, drafting: Drafting, hidden: Tensor, positions: Tensor) -> Tensor:
        model = self.model
        if self.plain_head:
            return drafting.pick(model, model.logits_processor, model.lm_head, hidden, positions)
        # Another model may scale its states, add a bias or use its embedding layer instead.
        logits = model.compute_logits(hidden)
        ranked, ids = logits.topk(min(drafting.candidates, logits.shape[1]))
        return drafting.pick_among(ranked, ids, positions)
