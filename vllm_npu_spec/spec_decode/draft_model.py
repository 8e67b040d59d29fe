"""A small language model as the drafter."""

from torch import Tensor
from vllm.config import VllmConfig, replace
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.attention.forward import Forward
from vllm_npu_spec.devices.graph import RoleParams
from vllm_npu_spec.models.checks import check_architecture
from vllm_npu_spec.spec_decode.fitting import on_drafter_ranks
from vllm_npu_spec.spec_decode.proposer import Drafting, Drafts, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class DraftModelProposer(Proposer):
    extra_rows = 1  # the new token, in the first pass
    model: VllmModule

    @classmethod
    def check(cls, config: VllmConfig) -> None:
        check_architecture(config.speculative_config.draft_model_config)

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        draft = config.speculative_config.draft_model_config
        self.model = get_model(
            vllm_config=replace(on_drafter_ranks(config), model_config=draft, quant_config=None),
            prefix="draft_model",
            load_config=get_draft_load_config(config),
        )
        self.forward = Forward(self.model, "draft", config, rows)

    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, params: RoleParams
    ) -> Drafts:
        # One token more than the target saw: the new one, which may follow k accepted drafts.
        ends = batch.ends.plus(1)
        meta = self.forward.state.metadata(batch, batch.extended, verified.start, ends, params)
        hidden = self.forward(meta, self.forward.tokens(batch, meta))
        hidden = hidden[batch.extended.starts[:-1] + verified.last + 1]

        drafts, computed = list[Tensor](), verified.computed
        head = self.model.logits_processor, self.model.lm_head
        for step in range(drafting.num_drafts):
            if step:
                later = ends.plus(step, more_slack=batch.k)
                meta = self.forward.state.metadata(
                    batch, batch.single, computed + step, later, params
                )
                hidden = self.forward(meta, drafts[-1])
            drafts.append(drafting.pick(self.model, *head, hidden, computed + (step + 1)))
        return Drafts.full(drafts, computed)
