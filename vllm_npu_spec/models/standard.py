"""Whether a built model has only layers and options that the plugin computes.

The plugin replaces vLLM's attention and experts, so an option that it does not know would be
dropped, and the text would be wrong without an error.
"""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.layers.attention.gqa import GqaBackend
from vllm_npu_spec.layers.attention.mla import LatentAttention
from vllm_npu_spec.layers.moe import missing_in_experts
from vllm_npu_spec.layers.norm import DeviceRMSNorm
from vllm_npu_spec.layers.rope import DeviceRope
from vllm_npu_spec.models.checks import is_listed, refusal


def check_layers(built: VllmModule, model: ModelConfig, config: VllmConfig) -> None:
    sharded = config.parallel_config.decode_context_parallel_size > 1
    for layer in built.modules():
        if isinstance(layer, MoERunner):
            missing = missing_in_experts(layer)
        elif is_listed(model):  # A listed family may bring attention of its own.
            continue
        else:
            missing = _missing_in_attention(layer, sharded)
        for feature in missing:
            raise refusal(feature, model)


def _missing_in_attention(layer: VllmModule, sharded: bool) -> Iterator[str]:
    if type(layer) is Attention:
        if layer.attn_backend is not GqaBackend:
            yield f"the attention backend {layer.attn_backend.__name__}"
        if layer.head_size_v != layer.head_size:
            yield "attention whose keys and values differ in size"
        if layer.impl.sinks is not None and sharded:
            yield "attention sinks under --decode-context-parallel-size"
        if layer.sliding_window and sharded:
            yield "a sliding window under --decode-context-parallel-size"
    elif isinstance(layer, LatentAttention):
        parts = layer.parts
        if parts.g_proj is not None:
            yield "MLA with an output gate"
        if not isinstance(parts.rotary_emb, DeviceRope) or parts.rotary_emb.is_neox_style:
            yield "MLA without an interleaved rotary embedding"
        norm = parts.kv_a_layernorm
        if not isinstance(norm, DeviceRMSNorm) or norm.variance_size_override:
            yield "MLA without a plain RMS norm of its latent"
    elif isinstance(layer, AttentionLayerBase):
        yield f"the layer {type(layer).__name__}"
