"""Multi-head latent attention, in place of vLLM's whole MLA block. H counts this rank's heads."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from vllm_npu_spec.attention.context_parallel import merge_pair
from vllm_npu_spec.attention.metadata import Metadata
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.devices.reference import read_pages
from vllm_npu_spec.devices.span import KVCache, Layout

HISTORY_CHUNK = 4096  # cached tokens that a prefill expands at a time


@MultiHeadLatentAttentionWrapper.register_oot
class LatentAttention(MultiHeadLatentAttentionWrapper):
    """A short query absorbs the up-projections and reads the latent cache in place.

    That costs 3.4 times the arithmetic for each query and key, so a long one expands the keys.
    """

    max_decode_query = 16
    kv_cache: KVCache

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: MLAModules,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        **fusion_hints: Any,
    ) -> None:
        nn.Module.__init__(self)
        self.parts, self.scale, self.heads = mla_modules, scale, num_heads
        self.q_rank, self.nope_size = q_lora_rank, qk_nope_head_dim
        # The cache's shape, under the names that vLLM's `Attention` uses.
        self.layer_name, self.num_kv_heads = f"{prefix}.attn", 1
        self.head_size, self.head_size_v = kv_lora_rank, qk_rope_head_dim

    def absorb(self, kv_b_weight: Tensor) -> None:
        """Split the loaded up-projection into its key and value halves, [H, width, latent]."""
        per_head = kv_b_weight.unflatten(0, (self.heads, -1))
        self.key_up = per_head[:, : self.nope_size].contiguous()
        self.value_up = per_head[:, self.nope_size :].contiguous()

    def forward(self, positions: Tensor, hidden: Tensor, scaling: Tensor | None = None) -> Tensor:
        meta: Metadata = get_forward_context().attn_metadata
        query, query_rope, latent, key_rope = self._project(positions, hidden)
        if scaling is not None:
            query, query_rope = query * scaling, query_rope * scaling
        get_device().kernels.write_kv(latent, key_rope, self.kv_cache, meta.slots)

        lens = meta.span.layout.host_lens
        sizes = [sum(lens[: meta.num_paged]), *lens[meta.num_paged :]]
        tensors = query, query_rope, latent, key_rope
        short, *long = zip(*(x.split(sizes) for x in tensors), strict=True)
        outs = [self._decode(meta, *short)] if meta.num_paged else []
        outs += [self._prefill(meta, i, *one) for i, one in enumerate(long, meta.num_paged)]
        out = outs[0] if len(outs) == 1 else torch.cat(outs)
        return self.parts.o_proj(out.flatten(1))[0]

    def _project(self, positions: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Query [T, H, nope], its rotary part, latent [T, 1, latent], and its rotary part."""
        parts, sizes = self.parts, [self.head_size, self.head_size_v]
        if self.q_rank is None:
            query = parts.q_proj(hidden)[0]
            latent, key_rope = parts.kv_a_proj_with_mqa(hidden)[0].split(sizes, -1)
        else:
            fused = parts.fused_qkv_a_proj(hidden)[0]
            query, latent, key_rope = fused.split([self.q_rank, *sizes], -1)
            query = parts.q_b_proj(parts.q_a_layernorm(query))[0]
        query = query.unflatten(-1, (self.heads, -1))
        rotary = parts.rotary_emb(positions, query[..., self.nope_size :], key_rope[:, None])
        return (
            query[..., : self.nope_size],
            rotary[0],
            parts.kv_a_layernorm(latent)[:, None],
            rotary[1],
        )

    def _expand(self, latent: Tensor, key_rope: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values of every head."""
        key, value = (
            (latent[:, 0] @ up.flatten(0, 1).T).unflatten(-1, (self.heads, -1))
            for up in (self.key_up, self.value_up)
        )
        return torch.cat([key, key_rope.expand(-1, self.heads, -1)], -1), value

    def _among_new(self, layout: Layout, query: Tensor, *new: Tensor) -> tuple[Tensor, Tensor]:
        return get_device().kernels.causal_attention(query, *self._expand(*new), layout, self.scale)

    def _decode(self, meta: Metadata, query: Tensor, query_rope: Tensor, *new: Tensor) -> Tensor:
        assert meta.paged is not None
        cache, scale = self.kv_cache, self.scale
        absorbed = torch.bmm(query.transpose(0, 1), self.key_up).transpose(0, 1)
        if meta.keyless is None:
            out, lse = meta.paged(absorbed, cache, scale, query_rope=query_rope)
        else:
            out, lse = meta.shard.attend(
                meta.paged, meta.keyless, absorbed, query_rope, cache, scale
            )
        out = torch.bmm(out.transpose(0, 1), self.value_up.transpose(1, 2)).transpose(0, 1)
        if not meta.history_only:
            return out
        assert lse is not None
        whole_query = torch.cat([query, query_rope], -1)
        return merge_pair((out, lse), self._among_new(meta.paged.span.layout, whole_query, *new))[0]

    def _prefill(
        self, meta: Metadata, request: int, query: Tensor, query_rope: Tensor, *new: Tensor
    ) -> Tensor:
        device, query = get_device(), torch.cat([query, query_rope], -1)
        result = self._among_new(Layout.of([len(query)], device.upload), query, *new)
        # The host's bound is exact during a prefill.
        history = int(meta.span.kv_bounds.host()[request]) - len(query)
        for cached in self._history(meta, meta.span.block_table[request], history):
            part = device.kernels.full_attention(query, *self._expand(*cached), self.scale)
            result = merge_pair(result, part)
        return result[0]

    def _history(self, meta: Metadata, blocks: Tensor, length: int) -> Iterator[list[Tensor]]:
        """The first `length` latents and rotary keys, in chunks and in no set order."""
        shard, block_size = meta.shard, self.kv_cache.key.shape[1]
        lens = [replace(shard, rank=rank).local_len(length) for rank in range(shard.size)]
        for first in range(0, lens[0], HISTORY_CHUNK):
            size = min(HISTORY_CHUNK, lens[0] - first)
            local = [read_pages(x, blocks[first // block_size :], size) for x in self.kv_cache]
            gathered = [shard.all_gather(x[None], 0) if shard.size > 1 else x[None] for x in local]
            for rank, held in enumerate(lens):
                if held > first:
                    yield [x[rank, : held - first] for x in gathered]
