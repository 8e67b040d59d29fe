"""Kimi-K2.5, whose text model is DeepSeek-V3."""

from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.interfaces import SupportsEagle3
from vllm.model_executor.models.utils import WeightsMapper

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.text_only import TextOnly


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


FAMILY = Family(
    targets={
        "KimiK25ForConditionalGeneration": KimiK25ForConditionalGeneration,
        "Kimi_K25ForConditionalGeneration": KimiK25ForConditionalGeneration,  # transformers' name
    },
)
