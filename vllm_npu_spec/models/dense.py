"""Decoders with grouped-query attention that need little or nothing beyond vLLM's classes."""

from vllm.config import VllmConfig
from vllm.model_executor.models import (
    gemma3,
    glm4,
    glm4_moe,
    glm4_moe_mtp,
    granite,
    llama,
    mistral,
    mixtral,
    qwen3,
    qwen3_moe,
)
from vllm.model_executor.models.interfaces import SupportsEagle3

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads.mtp import SharedHeadMtp
from vllm_npu_spec.models.inner_states import InnerStates
from vllm_npu_spec.models.text_only import TextOnly


class Qwen2ForCausalLM(llama.LlamaForCausalLM):
    """Qwen2 is Llama with a bias on the query, key and value projections."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class Glm4ForCausalLM(glm4.Glm4ForCausalLM, SupportsEagle3):
    """Its decoder is Llama's, which can return inner states."""


class MixtralForCausalLM(InnerStates, mixtral.MixtralForCausalLM):
    pass


class Gemma3ForCausalLM(InnerStates, gemma3.Gemma3ForCausalLM):
    pass


class Gemma3ForConditionalGeneration(TextOnly, SupportsEagle3):
    decoder = Gemma3ForCausalLM

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self.language_model.set_aux_hidden_state_layers(layers)


class Glm4MoeMtp(SharedHeadMtp, glm4_moe_mtp.Glm4MoeMTP):
    pass


FAMILY = Family(
    targets={
        "LlamaForCausalLM": llama.LlamaForCausalLM,
        "MistralForCausalLM": mistral.MistralForCausalLM,
        "Qwen2ForCausalLM": Qwen2ForCausalLM,
        "Qwen3ForCausalLM": qwen3.Qwen3ForCausalLM,
        "Qwen3MoeForCausalLM": qwen3_moe.Qwen3MoeForCausalLM,
        "Glm4MoeForCausalLM": glm4_moe.Glm4MoeForCausalLM,
        "Glm4ForCausalLM": Glm4ForCausalLM,
        "Gemma3ForCausalLM": Gemma3ForCausalLM,
        "Gemma3ForConditionalGeneration": Gemma3ForConditionalGeneration,
        "GraniteForCausalLM": granite.GraniteForCausalLM,
        "MixtralForCausalLM": MixtralForCausalLM,
    },
    heads={"mtp": {"Glm4MoeMTPModel": Glm4MoeMtp}},
)
