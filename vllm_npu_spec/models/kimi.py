"""The relatives of DeepSeek-V3: its predecessor V2, and Kimi-K2.5's text model.

Kimi-K2 needs no entry, as it is published under DeepSeek-V3's architecture name.
"""

from vllm.config import VllmConfig
from vllm.model_executor.models import deepseek_eagle3
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.interfaces import SupportsEagle3
from vllm.model_executor.models.utils import WeightsMapper

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads.eagle import CompleteHead, count_aux_layers
from vllm_npu_spec.models.text_only import TextOnly


class DeepseekV2ForCausalLM(DeepseekV3ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        if getattr(config, "topk_method", None) == "greedy":  # vLLM would still rank by groups.
            config.n_group = config.topk_group = 1
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class KimiK25ForConditionalGeneration(TextOnly, SupportsEagle3):
    decoder = DeepseekV3ForCausalLM
    hf_to_vllm_mapper = TextOnly.hf_to_vllm_mapper | WeightsMapper(
        orig_to_new_prefix={
            "language_model.layers.": "language_model.model.layers.",
            "language_model.model.blocks.": "language_model.model.layers.",  # by transformers
        }
    )

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self.language_model.set_aux_hidden_state_layers(layers)


class LatentEagle3Head(CompleteHead, deepseek_eagle3.Eagle3DeepseekV2ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        count_aux_layers(vllm_config.speculative_config)
        base = deepseek_eagle3.Eagle3DeepseekV2ForCausalLM
        base.__init__(self, vllm_config=vllm_config, prefix=prefix)
        self.has_own_lm_head = self.draft_id_to_target_id is not None


FAMILY = Family(
    targets={
        "DeepseekV2ForCausalLM": DeepseekV2ForCausalLM,
        "KimiK25ForConditionalGeneration": KimiK25ForConditionalGeneration,
        "Kimi_K25ForConditionalGeneration": KimiK25ForConditionalGeneration,  # transformers' name
    },
    heads={
        "eagle3": {
            "Eagle3DeepseekV2ForCausalLM": LatentEagle3Head,
            "Eagle3DeepseekV3ForCausalLM": LatentEagle3Head,
        }
    },
)
