"""Gemma3: five layers with a sliding window to each one without."""

from typing import Any

from torch import Tensor
from vllm.model_executor.models import gemma3, gemma3_mm
from vllm.model_executor.models.interfaces import SupportsEagle3

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.inner_states import InnerStates


class Gemma3ForCausalLM(InnerStates, gemma3.Gemma3ForCausalLM):
    pass


class Gemma3ForConditionalGeneration(gemma3_mm.Gemma3ForConditionalGeneration, SupportsEagle3):
    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self.language_model.set_aux_hidden_state_layers(layers)

    def forward(self, input_ids: Tensor, positions: Tensor, **inputs: Any) -> Any:
        """vLLM's would skip the class that keeps inner states."""
        return self.language_model(input_ids, positions, **inputs)


FAMILY = Family(
    targets={
        "Gemma3ForCausalLM": Gemma3ForCausalLM,
        "Gemma3ForConditionalGeneration": Gemma3ForConditionalGeneration,
    }
)
