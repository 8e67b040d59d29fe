"""The work that loaded models will give the kernels, read from their layers."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.recurrent import DeltaState
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.layers.attention.encoder import EncoderAttention
from vllm_npu_spec.layers.attention.mla import LatentAttention
from vllm_npu_spec.layers.attention.sparse import SparseLatentAttention
from vllm_npu_spec.layers.moe import can_dispatch, routing_of
from vllm_npu_spec.layers.rope import DeviceRope
from vllm_npu_spec.models.towers import tower_modules
from vllm_npu_spec.ops.int8_cache import TILE

Found = Iterator[tuple[str, dict[str, Any]]]  # works, each with the sizes of its trial
Cases = dict[str, list[tuple[dict[str, Any], int]]]  # by work: sizes, and their calls in a step


class Pass(NamedTuple):
    rows: int  # of a request
    slack: int
    times: int = 1


def cases_of(models: Sequence[VllmModule], config: VllmConfig) -> Cases:
    """`models` are the target, and then the drafter if there is one."""
    k, slack, spec = (
        config.num_speculative_tokens,
        Decisions.of(config).slack,
        config.speculative_config,
    )
    if spec and spec.speculator_config.parallel_drafting:
        drafting = [Pass(k + 1, slack + k)]
    else:
        drafting = [Pass(k + 1, slack), Pass(1, slack + k, k - 1)]
    calls: Counter[tuple[str, str]] = Counter()
    for model, passes in zip(models, ([Pass(k + 1, slack)], drafting), strict=False):
        for each in passes:
            tower = tower_modules(model)
            for layer in model.modules():
                if layer in tower and isinstance(layer, LinearBase):  # It is not packed.
                    continue
                for work, sizes in _work_of(layer, each, config):
                    calls[work, json.dumps(sizes)] += each.times
    calls["sampling", json.dumps({"vocab": config.model_config.get_vocab_size()})] += 1
    cases: Cases = {}
    for (work, text), count in (+calls).items():
        cases.setdefault(work, []).append((json.loads(text), count))
    return cases


def _work_of(layer: VllmModule, each: Pass, config: VllmConfig) -> Found:
    hidden, shards = config.model_config.get_hidden_size(), config.parallel_config
    if isinstance(layer, RMSNorm | GemmaRMSNorm):
        yield "rms_norm", {"width": len(layer.weight)}
        if len(layer.weight) == hidden:
            yield "add_rms_norm", {"width": hidden}
    elif isinstance(layer, LinearBase):
        yield from _linear(layer, hidden)
    elif isinstance(layer, Attention | LatentAttention):
        yield from _attention(layer, each, shards.decode_context_parallel_size)
    elif isinstance(layer, EncoderAttention):
        yield "encoder_attention", dict(heads=layer.num_heads, head_size=layer.head_size)
    elif isinstance(layer, MoERunner):
        yield from _experts(layer)
    elif isinstance(layer, DeltaState):
        _, heads, value_size, key_size = (kept := layer.per_row["states"]).shape
        text, dtype = config.model_config.hf_text_config, str(kept.dtype).removeprefix("torch.")
        group = text.linear_num_value_heads // text.linear_num_key_heads
        sizes = dict(heads=heads, group=group, key_size=key_size, value_size=value_size)
        yield from [("delta", sizes | {"state_dtype": dtype})] * layer.per_row["history"].shape[0]
    children = list(layer.children())
    if any(isinstance(child, SiluAndMul) for child in children):
        downs = (child for child in children if isinstance(child, RowParallelLinear))
        yield from (("swiglu", {"width": down.input_size_per_partition}) for down in downs)
    for rope in (x for x in children if isinstance(x, DeviceRope) and not x.is_in_tower):
        attention = next((child.impl for child in children if isinstance(child, Attention)), None)
        own, kv = (attention.num_heads, attention.num_kv_heads) if attention else (_heads(layer), 1)
        sizes = dict(head_size=rope.head_size, rotary=rope.cos_sin_cache.shape[1])
        yield "rope", dict(sizes, heads=own, kv_heads=kv, neox=rope.is_neox_style)


def _heads(layer: VllmModule) -> int:
    """The most that an MLA block rotates at once: its own, or its indexer's."""
    return max(
        getattr(layer, "num_local_heads", 1), getattr(getattr(layer, "indexer", None), "n_head", 1)
    )


def _linear(layer: VllmModule, hidden: int) -> Found:
    if layer.weight.dim() != 2:
        return
    outputs, inputs = layer.weight.shape
    if not (bits := getattr(layer.quant_method, "bits", 0)):
        yield "linear", dict(inputs=inputs, outputs=outputs)
        return
    static = "input_scale" in layer.quant_method.vectors
    yield "int8_linear", dict(inputs=inputs, outputs=outputs * 8 // bits, bits=bits, static=static)
    if inputs == hidden:
        yield "int8_norm", dict(width=hidden, static=static)


def _attention(layer: VllmModule, each: Pass, shards: int) -> Found:
    sizes: dict[str, Any] = dict(rows=each.rows, slack=each.slack, sharded=shards > 1)
    if not isinstance(layer, LatentAttention):
        impl = layer.impl
        shape = dict(heads=impl.num_heads, kv_heads=impl.num_kv_heads, head_size=impl.head_size)
        sizes |= dict(shape, window=impl.pages.window, causal=impl.causal)
        sizes["heads"] *= shards
        sizes |= {} if impl.sinks is None else {"with_lse": True}
        yield "write_kv", dict(heads=impl.num_kv_heads, widths=[impl.head_size] * 2)
        yield from (("attention", sizes), ("eager_attention", sizes))
        if impl.sees_pictures_whole:
            yield "eager_attention", sizes | {"with_lse": True}
        if shards > 1 or not impl.causal or impl.sees_pictures_whole:
            yield "dense_attention", dict(shape, value_size=impl.head_size)
            yield "merge", dict(heads=impl.num_heads, width=impl.head_size)
    else:
        heads, value_size = layer.heads, layer.arguments[5]
        yield "write_kv", dict(heads=1, widths=[layer.latent_size, layer.rope_size])
        yield "latents", dict(heads=heads, latent=layer.latent_size, rotary=layer.rope_size)
        for widths in (layer.nope_size, layer.latent_size), (layer.latent_size, value_size):
            yield "by_head", dict(heads=heads, inputs=widths[0], outputs=widths[1])
        if isinstance(layer, SparseLatentAttention):
            if indexer := layer.parts.indexer:
                sizes = dict(heads=heads, index_heads=indexer.n_head, count=indexer.topk_tokens)
                yield "int8_indexer" if layer.int8_index else "indexer", sizes
                yield "int8_attention" if layer.int8_latents else "sparse_attention", sizes
            if layer.int8_index or layer.int8_latents:
                yield "quantize", {"width": TILE}
            return
        sizes |= dict(heads=heads * shards, latent=[layer.nope_size, value_size])
        yield from (("latent_attention", sizes), ("eager_attention", sizes))
        width = layer.nope_size + layer.rope_size
        yield (
            "dense_attention",
            dict(heads=heads, kv_heads=heads, head_size=width, value_size=value_size),
        )
        yield "merge", dict(heads=heads, width=value_size)
    yield "lengths", sizes


def _experts(runner: VllmModule) -> Found:
    layer = runner.routed_experts
    routing, total = routing_of(layer), layer.global_num_experts
    yield "route", vars(routing) | {"bias": routing.bias is not None, "experts": total}
    bits, (local, _, inner) = getattr(layer.quant_method, "bits", 0), layer.w2_weight.shape
    sizes = dict(hidden=layer.w13_weight.shape[2], inner=inner, top_k=routing.top_k, bits=bits)
    sizes |= dict(local=local, total=total)
    floats = "biased_experts" if layer.moe_config.has_bias else "experts"
    yield "int8_experts" if bits else floats, sizes
    if runner.shared_experts is not None:
        yield "shared_experts", dict(hidden=sizes["hidden"], inner=inner)
    if can_dispatch(layer):
        yield "travel", sizes | {"spread": layer.moe_config.sp_size}
