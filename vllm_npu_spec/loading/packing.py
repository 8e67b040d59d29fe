"""Hand the loaded float weights to the device's matmul."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.layers.attention.mla import LatentAttention
from vllm_npu_spec.layers.rope import DeviceRope
from vllm_npu_spec.ops.kernels import Kernels, Linear


class PackedMethod(UnquantizedEmbeddingMethod):
    """Also looks up embeddings, for a model whose output layer is its embedding layer."""

    def __init__(self, linear: Linear) -> None:
        self.linear = linear

    def apply(self, layer: VllmModule, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linear(x, bias)


def release(layer: VllmModule) -> None:
    """Drop a weight that lives on in another form. vLLM's routers still read its dtype."""
    layer.weight = nn.Parameter(torch.empty(0, dtype=layer.weight.dtype), requires_grad=False)


def take_float_weight(layer: VllmModule) -> Tensor:
    if dequantize := getattr(layer.quant_method, "dequantize", None):
        return dequantize(layer)
    weight = layer.weight.data
    release(layer)
    return weight


def fuse_norms(model: VllmModule) -> None:
    """Let each decoder layer's norms quantize for the int8 layers that alone read them.

    Only for a tested family or head: in another model, a gate may read them too.
    """
    for layer in model.modules():
        if hasattr(layer, "post_attention_layernorm"):
            _fuse_norms_of(layer)


def _fuse_norms_of(layer: VllmModule) -> None:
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
            norm.quantizing = pack(norm.weight.data, norm.variance_epsilon, as_tensor)


def join_indexer_inputs(indexer: VllmModule) -> None:
    """vLLM has joined the weights of these two layers, but not a smoothed checkpoint's biases."""
    parts = indexer.wk, indexer.weights_proj
    if any(part.bias is not None for part in parts):
        biases = [p.weight.new_zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
        indexer.wk_weights_proj.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    for part in parts:
        release(part)


def pack_weights(kernels: Kernels, models: Sequence[VllmModule], config: ModelConfig) -> None:
    """Once all are loaded: to share a layer, the draft compares its weight with the target's."""
    layers = [item for model in models for item in model.named_modules(remove_duplicate=False)]
    for _, layer in layers:
        if isinstance(layer, LatentAttention):
            layer.absorb(take_float_weight(layer.parts.kv_b_proj))
            if layer.parts.indexer:
                join_indexer_inputs(layer.parts.indexer)
        elif isinstance(layer, DeviceRope):
            layer.cos_sin_cache = layer.cos_sin_cache.to(config.dtype)
    for name, layer in layers:
        method = type(getattr(layer, "quant_method", None))
        if method not in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
            continue
        # For a head of another dtype, vLLM reads the weight itself.
        is_head = name.endswith("head") and config.head_dtype == config.dtype
        if (is_head or isinstance(layer, LinearBase)) and layer.weight.numel():
            layer.quant_method = PackedMethod(kernels.pack_linear(layer.weight.data))
            if isinstance(layer, LinearBase | ParallelLMHead):
                release(layer)
