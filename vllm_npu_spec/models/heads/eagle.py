"""Eagle and Eagle3 heads."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.model_executor.models import llama_eagle, llama_eagle3, qwen3_eagle3
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from vllm_npu_spec.models.family import Family, MissingWeights


def aux_layers(spec: SpeculativeConfig) -> tuple[int, ...]:
    """The target's layers whose input an Eagle3 head reads; empty for vLLM's default ones."""
    if layers := get_eagle3_aux_layers_from_config(spec):
        return layers
    # SpecForge names the layers whose output it reads.
    nested = getattr(spec.draft_model_config.hf_config, "eagle_config", None) or {}
    return tuple(layer + 1 for layer in nested.get("eagle_aux_hidden_state_layer_ids") or ())


def count_aux_layers(spec: SpeculativeConfig) -> None:
    """vLLM would take a speculators head to read three."""
    if layers := aux_layers(spec):
        spec.draft_model_config.hf_config.num_aux_hidden_states = len(layers)


class CompleteHead(nn.Module):
    """What all heads need beyond vLLM's classes."""

    is_loaded = False  # After its checkpoint, a trainer may send any part of it.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Without `kwargs`, every start would warn about the head and pipeline parallelism."""
        return super().forward(*args, **kwargs)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        tensors = dict(weights)
        maps_words = getattr(self, "draft_id_to_target_id", None) is not None
        if maps_words and not (self.is_loaded or any("d2t" in name for name in tensors)):
            raise MissingWeights("d2t")
        self.is_loaded = True
        super().load_weights(tensors.items())  # type: ignore[misc]


class EagleHead(CompleteHead, llama_eagle.EagleLlamaForCausalLM):
    """The original EAGLE gives `fc` a bias unless its config says otherwise."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        llama_eagle.EagleLlamaForCausalLM.__init__(self, vllm_config=vllm_config, prefix=prefix)
        fc = self.get_submodule("model.fc")
        fc.bias = nn.Parameter(torch.zeros(len(fc.get_parameter("weight"))), requires_grad=False)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        tensors = dict(weights)
        if not (self.is_loaded or any(name.endswith("fc.bias") for name in tensors)):
            self.get_submodule("model.fc").register_parameter("bias", None)
        super().load_weights(tensors.items())


class EagleQwen2Head(EagleHead):
    """A Llama layer with a bias on the query, key and value projections."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        head = vllm_config.speculative_config.draft_model_config.hf_config
        head.qkv_bias = getattr(head, "qkv_bias", True)
        head.bias = False  # EAGLE means that of `fc`; vLLM would add one to the output projection.
        # vLLM numbers a head's layers after the target's, and looks them up in `layer_types`.
        head.target_layer_count = vllm_config.model_config.get_total_num_hidden_layers()
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class Eagle3Head(CompleteHead, llama_eagle3.Eagle3LlamaForCausalLM):
    """On dummy weights, vLLM would swap a draft vocabulary for the target's output layer."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        count_aux_layers(vllm_config.speculative_config)
        llama_eagle3.Eagle3LlamaForCausalLM.__init__(self, vllm_config=vllm_config, prefix=prefix)
        self.has_own_lm_head = self.draft_id_to_target_id is not None


class Eagle3Qwen3Head(CompleteHead, qwen3_eagle3.Eagle3Qwen3ForCausalLM):
    pass


FAMILY = Family(
    heads={
        "eagle": {"EagleLlamaForCausalLM": EagleHead, "EagleQwen2ForCausalLM": EagleQwen2Head},
        "eagle3": {
            "Eagle3LlamaForCausalLM": Eagle3Head,
            "LlamaForCausalLMEagle3": Eagle3Head,
            "Eagle3Qwen3ForCausalLM": Eagle3Qwen3Head,
        },
    }
)
