"""Turn loaded weights into the device's form. Each layer keeps the result as `packed`."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.layers.attention.mla import LatentAttention
from vllm_npu_spec.layers.moe import overlap_shared_experts
from vllm_npu_spec.layers.projection import Projection
from vllm_npu_spec.layers.rope import DeviceRope
from vllm_npu_spec.loading.released import release
from vllm_npu_spec.models.towers import tower_modules
from vllm_npu_spec.ops.kernels import Kernels


class PackedMethod(UnquantizedEmbeddingMethod):
    """Also looks up embeddings, for a model whose output layer is its embedding layer."""

    def apply(self, layer: VllmModule, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.packed(x, bias)


def take_float_weight(layer: VllmModule) -> Tensor:
    if dequantize := getattr(layer.quant_method, "dequantize", None):
        return dequantize(layer)
    weight = layer.weight.data
    release(layer)
    return weight


def fuse_norms(kernels: Kernels, layer: VllmModule) -> None:
    """Let a decoder layer's norms quantize for the int8 layers that alone read them."""
    attention, mlp = getattr(layer, "self_attn", None), getattr(layer, "mlp", None)
    first = getattr(attention, "qkv_proj", None) or getattr(attention, "fused_qkv_a_proj", None)
    if getattr(attention, "indexer", None):  # It reads the same input, in float.
        first = None
    # With its tokens shared out among ranks, a layer gathers what its first norm returns.
    gathers = getattr(layer, "use_sequence_parallel_moe", False)
    for norm, reader, as_tensor in (
        (getattr(layer, "input_layernorm", None), first, gathers),
        (layer.post_attention_layernorm, getattr(mlp, "gate_up_proj", None), False),
    ):
        pack = getattr(getattr(reader, "quant_method", None), "pack_norm", None)
        if pack and norm is not None and getattr(norm, "bias", None) is None:
            norm.packed = pack(kernels, norm.weight.data, norm.variance_epsilon, as_tensor)


def join_indexer_inputs(indexer: VllmModule) -> None:
    """vLLM has joined the weights of these two layers, but not a smoothed checkpoint's biases.

    Its joined weight is no parameter, so it would be neither packed nor reloaded.
    """
    parts, joined = (indexer.wk, indexer.weights_proj), indexer.wk_weights_proj
    joined.weight = nn.Parameter(joined.weight.to(indexer.wk.weight.device), requires_grad=False)
    if any(part.bias is not None for part in parts):
        biases = [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
        joined.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    for part in parts:
        release(part)


class Packer:
    """Packs once all models are loaded: to share a layer, a head compares it with the target's."""

    def __init__(self, kernels: Kernels, config: ModelConfig) -> None:
        self.kernels, self.config = kernels, config
        self._heads: set[nn.Module] = set()
        self._decoder_layers: set[nn.Module] = set()
        self._towers: set[nn.Module] = set()  # They run in no graph, and read their own weights.

    def survey(self, model: VllmModule, fuses_norms: bool) -> None:
        """A norm cannot be fused if an adapter, or an untested model's gate, reads its output."""
        self._towers |= tower_modules(model)
        for rope in (layer for layer in self._towers if isinstance(layer, DeviceRope)):
            rope.is_in_tower = True
        for name, layer in model.named_modules(remove_duplicate=False):
            # For a head of another dtype, vLLM reads the weight itself.
            if name.endswith("head") and self.config.head_dtype == self.config.dtype:
                self._heads.add(layer)
            if fuses_norms and hasattr(layer, "post_attention_layernorm"):
                self._decoder_layers.add(layer)

    def only(self, model: VllmModule) -> "Packer":
        """Forget the other models, so that their memory is freed."""
        self._heads &= set(model.modules())
        self._decoder_layers &= set(model.modules())
        self._towers &= set(model.modules())
        return self

    def pack(self, modules: Iterable[VllmModule]) -> None:
        """Any modules of the surveyed models, in whole decoder layers."""
        layers = dict.fromkeys(layer for layer in modules if layer not in self._towers)
        for layer in layers:
            if isinstance(layer, LatentAttention):
                layer.absorb(take_float_weight(layer.parts.kv_b_proj))
                if layer.parts.indexer:
                    join_indexer_inputs(layer.parts.indexer)
            elif isinstance(layer, MoERunner):
                overlap_shared_experts(layer)
            elif isinstance(layer, DeviceRope):
                layer.cos_sin_cache = layer.cos_sin_cache.to(self.config.dtype)
        for layer in layers:
            if any(weight.numel() for weight in _matrices(layer)):
                self._pack_matrices(layer)
        for layer in layers.keys() & self._decoder_layers:
            fuse_norms(self.kernels, layer)

    def _pack_matrices(self, layer: VllmModule) -> None:
        method = getattr(layer, "quant_method", None)
        is_float = type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        is_linear = is_float and (isinstance(layer, LinearBase) or layer in self._heads)
        if pack := getattr(method, "pack", None):
            layer.packed = pack(self.kernels, layer)
        elif is_linear or isinstance(layer, Projection):
            layer.packed = self.kernels.pack_linear(layer.weight.data)
            layer.quant_method = PackedMethod()
            if isinstance(layer, LinearBase | ParallelLMHead | Projection):
                release(layer)


def _matrices(layer: nn.Module) -> list[Tensor]:
    return [weight for weight in layer.parameters(recurse=False) if weight.dim() > 1]
