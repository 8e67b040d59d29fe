"""Multi-head latent attention, in place of vLLM's whole MLA block. H counts this rank's heads."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper

from vllm_npu_spec.cache.declarations import PagedTensor, Pages, Stateful
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.attention.prefills import Prefills
from vllm_npu_spec.layers.low_rank import LowRank
from vllm_npu_spec.ops.kernels import Latents
from vllm_npu_spec.ops.paged import Attended, merge_pair
from vllm_npu_spec.ops.span import KVCache, Layout

HISTORY_CHUNK = 4096  # cached tokens that the prefills expand at a time


@MultiHeadLatentAttentionWrapper.register_oot
class LatentAttention(MultiHeadLatentAttentionWrapper, Stateful):
    """A short query absorbs the up-projections and reads the latent cache in place.

    That costs 3.4 times the arithmetic for each query and key, so a long one expands the keys.
    """

    costliest_history = 2 * HISTORY_CHUNK
    low_rank: LowRank | None = None  # of the up-projection, under LoRA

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
        sizes = qk_nope_head_dim, qk_rope_head_dim, v_head_dim, q_lora_rank, kv_lora_rank
        self.arguments = hidden_size, num_heads, scale, *sizes, mla_modules  # to build a variant
        self.parts, self.scale, self.heads = mla_modules, scale, num_heads
        self.q_rank, self.nope_size = q_lora_rank, qk_nope_head_dim
        self.latent_size, self.rope_size = kv_lora_rank, qk_rope_head_dim
        self.layer_name, self.max_decode_query = f"{prefix}.attn", get_device().max_decode_rows
        dtype = torch.get_default_dtype()
        latent = PagedTensor("latent", 1, kv_lora_rank, dtype)
        rope = PagedTensor("rope", 1, qk_rope_head_dim, dtype)
        self.pages: Pages = Pages((latent, rope), replicated=True)

    @property
    def kv_cache(self) -> KVCache:
        return KVCache(self.state["latent"], self.state["rope"])

    def absorb(self, kv_b_weight: Tensor) -> None:
        """Split the up-projection: [H, width, latent] for keys, [H, latent, width] for values."""
        per_head = kv_b_weight.unflatten(0, (self.heads, -1))
        key_up, value_up = per_head[:, : self.nope_size], per_head[:, self.nope_size :].mT
        self.key_up = nn.Parameter(key_up.contiguous(), requires_grad=False)
        self.value_up = nn.Parameter(value_up.contiguous(), requires_grad=False)

    def forward(self, positions: Tensor, hidden: Tensor, scaling: Tensor | None = None) -> Tensor:
        meta: Metadata = get_forward_context().attn_metadata
        query, query_rope, compressed, _ = self._project(hidden, scaling)
        lens = meta.span.layout.host_lens
        if meta.num_paged == len(lens) and not meta.history_only:  # It reads only the cache.
            query_rope = self._store(meta, query_rope, compressed)
            return self.parts.o_proj(self._decode(meta, query, query_rope).flatten(1))[0]

        query_rope, latent, key_rope = self._store_and_keep(meta, query_rope, compressed)
        tensors, short = (query, query_rope, latent, key_rope), sum(lens[: meta.num_paged])
        outs = [self._decode(meta, *(x[:short] for x in tensors))] if short else []
        if meta.num_paged < len(lens):
            outs.append(self._prefill(meta, *(x[short:] for x in tensors)))
        out = outs[0] if len(outs) == 1 else torch.cat(outs)
        return self.parts.o_proj(out.flatten(1))[0]

    def _project(self, hidden: Tensor, scaling: Tensor | None) -> tuple[Tensor, ...]:
        """The query [T, H, nope] and [T, H, rotary], the key [T, latent + rotary], and what the
        query was projected from.
        """
        parts = self.parts
        if self.q_rank is None:
            source, compressed = hidden, parts.kv_a_proj_with_mqa(hidden)[0]
            query = parts.q_proj(source)[0]
        else:
            fused = parts.fused_qkv_a_proj(hidden)[0]
            source = parts.q_a_layernorm(fused[:, : self.q_rank])
            query, compressed = parts.q_b_proj(source)[0], fused[:, self.q_rank :]
        query = query.unflatten(-1, (self.heads, -1))
        if scaling is not None:
            query = query * scaling
        return query[..., : self.nope_size], query[..., self.nope_size :], compressed, source

    def _latents(self, meta: Metadata) -> Latents:
        plan, table = get_device().kernels.plan_latents, self.parts.rotary_emb.cos_sin_cache
        return meta.shared("latents", lambda: plan(meta.positions, meta.slot_mapping, table))

    def _store(self, meta: Metadata, query_rope: Tensor, compressed: Tensor) -> Tensor:
        """Cache the new keys, and return the rotated `query_rope`."""
        norm = self.parts.kv_a_layernorm
        if getattr(norm, "bias", None) is not None:
            return self._store_and_keep(meta, query_rope, compressed)[0]
        weight, eps = norm.weight, norm.variance_epsilon
        return self._latents(meta).store(query_rope, compressed, weight, eps, self.kv_cache)

    def _store_and_keep(
        self, meta: Metadata, query_rope: Tensor, compressed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `_store`, and also return the new latents and rotary keys."""
        query_rope, latent, key_rope = self._new_keys(meta, query_rope, compressed)
        get_device().kernels.write_kv(latent, key_rope, self.kv_cache, meta.slot_mapping)
        return query_rope, latent, key_rope

    def _new_keys(
        self, meta: Metadata, query_rope: Tensor, compressed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        latent, key_rope = compressed.split([self.latent_size, self.rope_size], -1)
        query_rope, key_rope = self._latents(meta).rotate(query_rope, key_rope[:, None])
        return query_rope, self.parts.kv_a_layernorm(latent)[:, None], key_rope

    def _into_latent(self, query: Tensor) -> Tensor:
        absorbed = get_device().kernels.by_head(query, self.key_up)
        return absorbed + self.low_rank.into_latent(query) if self.low_rank else absorbed

    def _out_of_latent(self, attended: Tensor) -> Tensor:
        out = get_device().kernels.by_head(attended, self.value_up)
        return out + self.low_rank.out_of_latent(attended, out.shape[2]) if self.low_rank else out

    def _expand(self, latent: Tensor, key_rope: Tensor, tokens: Any) -> tuple[Tensor, Tensor]:
        """Of every head. For each key, `tokens` picks one of the pass's with the same request."""
        ups = self.key_up.flatten(0, 1).T, self.value_up.transpose(0, 1).flatten(1)
        key, value = ((latent[:, 0] @ up).unflatten(-1, (self.heads, -1)) for up in ups)
        if low_rank := self.low_rank:
            both = torch.cat([key, value], -1)
            picked = tokens if isinstance(tokens, slice) else get_device().upload(tokens)
            both = low_rank.add(both.flatten(1), latent[:, 0], low_rank.foreign(None)[picked])
            key, value = both.unflatten(1, (self.heads, -1)).tensor_split([self.nope_size], -1)
            value = value.contiguous()
        return torch.cat([key, key_rope.expand(-1, self.heads, -1)], -1), value

    def _among_new(self, layout: Layout, query: Tensor, tokens: slice, *new: Tensor) -> Attended:
        keys = self._expand(new[0], new[1], tokens)
        return get_device().kernels.causal_attention(query, *keys, layout, self.scale)

    def _decode(self, meta: Metadata, query: Tensor, query_rope: Tensor, *new: Tensor) -> Tensor:
        cache, scale, paged = self.kv_cache, self.scale, meta.latent_paged
        if meta.keyless is None and not self.low_rank:
            ups, by_head = (self.key_up, self.value_up), get_device().kernels.by_head
            return paged.absorbed(query, query_rope, cache, scale, *ups, by_head)
        absorbed = self._into_latent(query)
        if meta.keyless is None:
            return self._out_of_latent(paged(absorbed, cache, scale, query_rope=query_rope)[0])
        out, lse = meta.shard.attend(paged, meta.keyless, absorbed, query_rope, cache, scale)
        out = self._out_of_latent(out)
        if not meta.history_only:
            return out
        whole_query = torch.cat([query, query_rope], -1)
        among_new = self._among_new(meta.served.layout, whole_query, slice(len(query)), *new)
        return merge_pair((out, lse), among_new)[0]

    def _prefill(self, meta: Metadata, query: Tensor, query_rope: Tensor, *new: Tensor) -> Tensor:
        """All long prefills at once: among their new tokens, then over their cached ones."""
        kernels, block_size = get_device().kernels, self.kv_cache.key.shape[1]
        prefills = meta.shared("prefills", lambda: Prefills(meta, block_size, HISTORY_CHUNK))
        query = torch.cat([query, query_rope], -1)
        out, lse = self._among_new(prefills.layout, query, slice(-len(query), None), *new)
        for part in prefills.rounds:
            cached = [x.flatten(0, 1).index_select(0, part.slot_mapping) for x in self.kv_cache]
            if part.order is not None:
                cached = [meta.shard.all_gather(x, 0).index_select(0, part.order) for x in cached]
            rows, lens = part.queries, (part.query_lens, part.seq_lens)
            keys = self._expand(cached[0], cached[1], part.owners)
            more = kernels.history_attention(query[rows], *keys, *lens, self.scale)
            if sum(part.query_lens) == len(query):
                out, lse = kernels.merge_attention((out, lse), more)
            else:
                out[rows], lse[rows] = kernels.merge_attention((out[rows], lse[rows]), more)
        return out
