"""Latent attention over the keys that an indexer selects, as in DeepSeek-V3.2 and GLM-5."""

import sys
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.utils import extract_layer_index

from vllm_npu_spec.cache.declarations import PagedTensor
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.decisions import Int8Cache
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.attention.mla import LatentAttention
from vllm_npu_spec.ops import int8_cache
from vllm_npu_spec.ops.sparse import SparseAttention


@dataclass
class _Pass:
    """What the layers of one pass share."""

    attention: SparseAttention
    # [T] int64. A token that must not be stored goes to block 0, which no request owns.
    slot_mapping: Tensor
    selection: Tensor = field(init=False)  # of the latest layer that has an indexer

    @classmethod
    def of(cls, meta: Metadata) -> "_Pass":
        plan = get_device().kernels.plan_sparse
        return meta.shared(
            "sparse", lambda: cls(plan(meta.span), meta.slot_mapping.clamp(min=0).long())
        )


class SparseLatentAttention(LatentAttention):
    """Each query has its own keys, so prefills absorb the up-projections as decodes do.

    A layer without an indexer attends to the selection of the last layer that had one.
    """

    def __init__(self, dense: LatentAttention, selects_once: bool, int8: Int8Cache) -> None:
        """Under `selects_once`, an MTP module's later passes keep the selection of its first."""
        super().__init__(*dense.arguments, prefix=dense.layer_name.removesuffix(".attn"))
        self.selects_once, self.max_decode_query = selects_once, sys.maxsize
        tensors, dtype, self.int8_latents = (
            self.pages.tensors,
            torch.get_default_dtype(),
            int8.latents,
        )
        if int8.latents:
            width = int8_cache.packed_width(self.latent_size, self.rope_size, dtype)
            tensors = (PagedTensor("packed", 1, width, torch.int8),)
        number, indexer = extract_layer_index(self.layer_name), self.parts.indexer
        self.int8_index = int8.indexer and number in (int8.index_layers or [number])
        if indexer and self.int8_index:
            self.register_buffer("mixing", int8_cache.hadamard(indexer.head_dim), persistent=False)
            index = PagedTensor("index", 1, indexer.head_dim, torch.int8)
            tensors += index, PagedTensor("index_scales", 1, 1, torch.float16)
        elif indexer:
            tensors += (PagedTensor("index", 1, indexer.head_dim, dtype),)
        self.pages = self.pages._replace(tensors=tensors)

    def forward(self, positions: Tensor, hidden: Tensor, scaling: Tensor | None = None) -> Tensor:
        meta: Metadata = get_forward_context().attn_metadata
        query, query_rope, compressed, low_rank = self._project(hidden, scaling)
        shared, kernels = _Pass.of(meta), get_device().kernels
        if self.int8_latents:
            query_rope, *keys = self._new_keys(meta, query_rope, compressed)
            self._keep(shared, packed=int8_cache.pack(keys[0], keys[1], kernels.quantize))
            attend = partial(shared.attention.attend_int8, pages=self.state["packed"])
        else:
            query_rope = self._store(meta, query_rope, compressed)
            attend = partial(shared.attention.attend, cache=self.kv_cache)

        if self.selects_once and meta.first_pass:
            first, last = meta.first_pass
            shared.selection = _Pass.of(first).selection.index_select(0, last)
        elif self.parts.indexer:
            shared.selection = self._select(shared, positions, hidden, low_rank)
        query = self._into_latent(query)
        out = attend(query, query_rope, selection=shared.selection, scale=self.scale)
        return self.parts.o_proj(self._out_of_latent(out).flatten(1))[0]

    def _keep(self, shared: _Pass, **entries: Tensor) -> None:
        for name, values in entries.items():
            self.state[name].flatten(0, 1).index_copy_(0, shared.slot_mapping, values)

    def _select(self, shared: _Pass, positions: Tensor, hidden: Tensor, low_rank: Tensor) -> Tensor:
        """Cache the indexer's new keys, and rank all keys. No constant factor changes that order.

        vLLM's own indexer would round to FP8, which the NPU lacks.
        """
        indexer, pages, size = self.parts.indexer, self.state["index"], self.rope_size
        query = indexer.wq_b(low_rank)[0].unflatten(-1, (indexer.n_head, -1))
        key, weights = indexer.wk_weights_proj(hidden)[0].tensor_split([indexer.head_dim], -1)
        key = indexer.k_norm(key)[:, None]
        # Only the rotary parts go in: whole heads would be too wide for some releases of CANN.
        rotated = self.parts.indexer_rotary_emb(positions, query[..., :size], key[..., :size])
        query, key = (
            torch.cat([part, whole[..., size:]], -1)
            for part, whole in zip(rotated, (query, key), strict=True)
        )
        if not self.int8_index:
            self._keep(shared, index=key)
            return shared.attention.select(query, weights, pages, indexer.topk_tokens)
        quantize = get_device().kernels.quantize
        (query, steps), (key, scales) = quantize(query @ self.mixing), quantize(key @ self.mixing)
        self._keep(shared, index=key, index_scales=scales.half()[..., None])
        weights, keys = int8_cache.head_weights(weights, steps), (pages, self.state["index_scales"])
        return shared.attention.select_int8(query, weights, *keys, indexer.topk_tokens)
