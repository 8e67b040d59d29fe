"""The model classes behind the supported architectures.

vLLM would serve Llama and Qwen2 through transformers' modules, which bypass the device's fused
kernels. Registering classes, not names, also spares each start a subprocess that inspects them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.models import (
    deepseek_mtp,
    deepseek_v2,
    glm4_moe,
    glm4_moe_mtp,
    llama,
    llama_eagle,
    llama_eagle3,
    mistral,
    qwen3,
    qwen3_eagle3,
    qwen3_moe,
)

from vllm_npu_spec.config.heads import aux_layers


class Qwen2ForCausalLM(llama.LlamaForCausalLM):
    """Qwen2 is Llama with a bias on the query, key and value projections."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class DeepseekV3ForCausalLM(deepseek_v2.DeepseekV3ForCausalLM):
    """With data, tensor and expert parallelism, an MoE layer returns each rank's share of tokens.

    vLLM knows a share by its length, and so takes the share of a lone token for the whole. On all
    ranks but the first, that share is padding.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers:
            if layer.use_sequence_parallel_moe:
                layer.register_forward_hook(self._spread_lone_token)

    @staticmethod
    def _spread_lone_token(
        layer: nn.Module, inputs: tuple[Tensor, ...], states: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        positions = inputs[0]
        if len(positions) > 1:
            return states
        return get_tp_group().all_gather(torch.cat(states), 0).split(1)[: len(states)]


class CompleteHead(nn.Module):
    """vLLM leaves a head's missing tensors uninitialised, which only shows as lost acceptance."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Without `kwargs`, every start would warn about the head and pipeline parallelism."""
        return super().forward(*args, **kwargs)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        floats = {name: p for name, p in self.named_parameters() if p.is_floating_point()}
        for parameter in floats.values():
            parameter.data.fill_(torch.nan)
        tensors = dict(weights)
        super().load_weights(tensors.items())  # type: ignore[misc]
        missing = [name for name, parameter in floats.items() if parameter.isnan().any()]
        optional = ["model.embed_tokens.weight", "model.fc.bias"]
        if getattr(self, "draft_id_to_target_id", None) is None:
            optional.append("lm_head.weight")
        elif not any("d2t" in name for name in tensors):
            missing.append("d2t")
        if absent := [name for name in missing if name not in optional]:
            raise ValueError(
                f"The draft head's checkpoint lacks {', '.join(absent)}. Download it again, and "
                "check that the speculative method matches the head."
            )
        if "model.fc.bias" in missing:
            self.get_submodule("model.fc").register_parameter("bias", None)


class EagleHead(CompleteHead, llama_eagle.EagleLlamaForCausalLM):
    """The original EAGLE gives `fc` a bias unless its config says otherwise."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        llama_eagle.EagleLlamaForCausalLM.__init__(self, vllm_config=vllm_config, prefix=prefix)
        fc = self.get_submodule("model.fc")
        fc.bias = nn.Parameter(torch.zeros(len(fc.get_parameter("weight"))), requires_grad=False)


class Eagle3Head(CompleteHead, llama_eagle3.Eagle3LlamaForCausalLM):
    """On dummy weights, vLLM would swap a draft vocabulary for the target's output layer."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        spec = vllm_config.speculative_config
        if layers := aux_layers(spec):  # vLLM would take a speculators head to read three.
            spec.draft_model_config.hf_config.num_aux_hidden_states = len(layers)
        llama_eagle3.Eagle3LlamaForCausalLM.__init__(self, vllm_config=vllm_config, prefix=prefix)
        self.has_own_lm_head = self.draft_id_to_target_id is not None


class Eagle3Qwen3Head(CompleteHead, qwen3_eagle3.Eagle3Qwen3ForCausalLM):
    pass


CLASSES = {
    "LlamaForCausalLM": llama.LlamaForCausalLM,
    "MistralForCausalLM": mistral.MistralForCausalLM,
    "Qwen2ForCausalLM": Qwen2ForCausalLM,
    "Qwen3ForCausalLM": qwen3.Qwen3ForCausalLM,
    "Qwen3MoeForCausalLM": qwen3_moe.Qwen3MoeForCausalLM,
    "DeepseekV3ForCausalLM": DeepseekV3ForCausalLM,
    "Glm4MoeForCausalLM": glm4_moe.Glm4MoeForCausalLM,
    "EagleLlamaForCausalLM": EagleHead,
    "Eagle3LlamaForCausalLM": Eagle3Head,
    "LlamaForCausalLMEagle3": Eagle3Head,
    "Eagle3Qwen3ForCausalLM": Eagle3Qwen3Head,
    "DeepSeekMTPModel": deepseek_mtp.DeepSeekMTP,
    "Glm4MoeMTPModel": glm4_moe_mtp.Glm4MoeMTP,
}
for _architecture, _class in CLASSES.items():
    ModelRegistry.register_model(_architecture, _class)
