"""Gemma3: five layers with a sliding window to each one without."""

from vllm.model_executor.models import gemma3
from vllm.model_executor.models.interfaces import SupportsEagle3

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.inner_states import InnerStates
from vllm_npu_spec.models.text_only import TextOnly


class Gemma3ForCausalLM(InnerStates, gemma3.Gemma3ForCausalLM):
    pass


class Gemma3ForConditionalGeneration(TextOnly, SupportsEagle3):
    decoder = Gemma3ForCausalLM

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self.language_model.set_aux_hidden_state_layers(layers)


FAMILY = Family(
    targets={
        "Gemma3ForCausalLM": Gemma3ForCausalLM,
        "Gemma3ForConditionalGeneration": Gemma3ForConditionalGeneration,
    }
)
