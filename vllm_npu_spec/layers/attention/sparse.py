"""Latent attention over the keys that an indexer selects, as in DeepSeek-V3.2 and GLM-5."""

import sys
from dataclasses import dataclass, field

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_npu_spec.cache.declarations import PagedTensor
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.attention.mla import LatentAttention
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

    def __init__(self, dense: LatentAttention, selects_once: bool) -> None:
        """Under `selects_once`, an MTP module's later passes keep the selection of its first."""
        super().__init__(*dense.arguments, prefix=dense.layer_name.removesuffix(".attn"))
        self.selects_once, self.max_decode_query = selects_once, sys.maxsize
        if indexer := self.parts.indexer:
            index = PagedTensor("index", 1, indexer.head_dim, torch.get_default_dtype())
            self.pages = self.pages._replace(tensors=(*self.pages.tensors, index))

    def forward(self, positions: Tensor, hidden: Tensor, scaling: Tensor | None = None) -> Tensor:
        meta: Metadata = get_forward_context().attn_metadata
        query, query_rope, compressed, low_rank = self._project(hidden, scaling)
        query_rope = self._store(meta, query_rope, compressed)

        shared = _Pass.of(meta)
        if self.selects_once and meta.first_pass:
            first, last = meta.first_pass
            shared.selection = _Pass.of(first).selection.index_select(0, last)
        elif self.parts.indexer:
            shared.selection = self._select(shared, positions, hidden, low_rank)
        by_head, keys = get_device().kernels.by_head, (self.kv_cache, shared.selection)
        out = shared.attention.attend(by_head(query, self.key_up), query_rope, *keys, self.scale)
        return self.parts.o_proj(by_head(out, self.value_up).flatten(1))[0]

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
        pages.flatten(0, 1).index_copy_(0, shared.slot_mapping, key)
        return shared.attention.select(query, weights, pages, indexer.topk_tokens)
