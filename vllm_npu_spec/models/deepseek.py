"""DeepSeek-V2 and V3: latent attention, routed experts and an MTP module.

Kimi-K2 is published under V3's architecture name.
"""

from vllm.config import VllmConfig
from vllm.model_executor.models import deepseek_eagle3, deepseek_mtp
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM

from vllm_npu_spec.models.family import PROJECTIONS, Family
from vllm_npu_spec.models.heads.eagle import CompleteHead, count_aux_layers
from vllm_npu_spec.models.heads.mtp import SharedHeadMtp


class DeepseekV2ForCausalLM(DeepseekV3ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        if getattr(config, "topk_method", None) == "greedy":  # vLLM would still rank by groups.
            config.n_group = config.topk_group = 1
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class DeepseekMtp(SharedHeadMtp, deepseek_mtp.DeepSeekMTP):
    pass


class LatentEagle3Head(CompleteHead, deepseek_eagle3.Eagle3DeepseekV2ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        count_aux_layers(vllm_config.speculative_config)
        base = deepseek_eagle3.Eagle3DeepseekV2ForCausalLM
        base.__init__(self, vllm_config=vllm_config, prefix=prefix)
        self.has_own_lm_head = self.draft_id_to_target_id is not None


FAMILY = Family(
    expert_parts=PROJECTIONS,
    targets={
        "DeepseekV2ForCausalLM": DeepseekV2ForCausalLM,
        "DeepseekV3ForCausalLM": DeepseekV3ForCausalLM,
    },
    heads={
        "mtp": {"DeepSeekMTPModel": DeepseekMtp},
        "eagle3": {
            "Eagle3DeepseekV2ForCausalLM": LatentEagle3Head,
            "Eagle3DeepseekV3ForCausalLM": LatentEagle3Head,
        },
    },
)
