"""The backend behind vLLM's `Attention` layer: multi-head and grouped-query attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from vllm_npu_spec.cache.declarations import PagedTensor, Pages, Stateful
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops.paged import merge_pair
from vllm_npu_spec.ops.span import KVCache


class GqaBackend(AttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["GqaImpl"]:
        return GqaImpl

    @staticmethod
    def get_builder_cls() -> None:
        """The step derives its own `Metadata`."""


class GqaImpl(AttentionImpl, Stateful):
    """One paged call serves decodes and prefills alike."""

    causal = True  # A block drafter turns it off: each query then sees its whole block.
    sees_pictures_whole = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **extras: Any,
    ) -> None:
        unusual = {
            "alibi_slopes": alibi_slopes,
            "logits_soft_cap": logits_soft_cap,
            "kv_sharing": kv_sharing_target_layer_name,
            "bidirectional attention": None if attn_type == AttentionType.DECODER else True,
            **extras,
        }
        if used := [name for name, value in unusual.items() if value is not None]:
            raise ValueError(f"vllm-npu-spec has no attention with {used[0]}. Use another model.")
        self.scale, self.sinks = scale, sinks  # [H]: a score that takes weight, and has no value
        shape = num_kv_heads or num_heads, head_size, torch.get_default_dtype()
        tensors = PagedTensor("key", *shape), PagedTensor("value", *shape)
        self.pages: Pages = Pages(tensors, sliding_window, any_group=True)
        # vLLM reads these when it prints a model.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size

    def store(self, key: Tensor, value: Tensor, meta: Metadata) -> KVCache:
        """Cache the pass's keys and values, each [T, KV heads, width]."""
        cache = KVCache(**self.state)
        get_device().kernels.write_kv(key, value, cache, meta.of(self.group).slot_mapping)
        return cache

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,  # vLLM's placeholder
        attn_metadata: Metadata,
        output: Tensor,
        **unused_scales: Any,
    ) -> Tensor:
        kernels, window = get_device().kernels, self.pages.window
        cache, meta = self.store(key, value, attn_metadata), attn_metadata.of(self.group)
        if not self.causal:
            plan = partial(kernels.plan_block, meta.span, window)
            attend = meta.shared(f"block, window {window}", plan)
            return output.copy_(attend(query, key, value, cache, self.scale))
        if self.sinks is not None:
            out, lse = meta.paged(query, cache, self.scale, window=window, with_lse=True)
            assert lse is not None
            return torch.mul(out, (lse - self.sinks).sigmoid()[..., None], out=output)
        if self.sees_pictures_whole and meta.batch.media and (later := meta.batch.media.later_keys):
            out, lse = meta.paged(query, cache, self.scale, window=window, with_lse=True)
            assert lse is not None
            own = later.queries
            parts = query[own], key[later.keys], value[later.keys]
            more = kernels.causal_attention(*parts, later.layout, self.scale)
            return output.copy_(out).index_copy_(0, own, merge_pair((out[own], lse[own]), more)[0])
        if meta.keyless is None:
            return meta.paged.into(output, query, cache, self.scale, window)
        result = meta.shard.attend(meta.paged, meta.keyless, query, None, cache, self.scale)
        if meta.history_only:
            new = kernels.causal_attention(query, key, value, meta.span.layout, self.scale)
            result = merge_pair(result, new)
        return output.copy_(result[0])
