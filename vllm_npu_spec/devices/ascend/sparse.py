"""Sparse attention on Ascend. Both operators read their lengths on the device.

So a captured call needs neither a task nor slack rows, and prefills take the same path as decodes.
"""

import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend.attention import CAUSAL, fused_by_head
from vllm_npu_spec.devices.ascend.limits import latent_heads
from vllm_npu_spec.ops.span import KVCache
from vllm_npu_spec.ops.sparse import SparseAttention

ABSORBED = 2  # the `attention_mode` of MLA


class AscendSparse(SparseAttention):
    def select(self, query: Tensor, weights: Tensor, pages: Tensor, count: int) -> Tensor:
        selection, _ = torch_npu.npu_lightning_indexer(
            query.contiguous(),
            pages,
            weights.contiguous(),
            actual_seq_lengths_query=self.span.layout.query_start_loc[1:],
            actual_seq_lengths_key=self.span.seq_lens,
            block_table=self.span.block_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=count,
            sparse_mode=CAUSAL,
        )
        return selection[:, 0]

    def attend(
        self, query: Tensor, query_rope: Tensor, cache: KVCache, selection: Tensor, scale: float
    ) -> Tensor:
        heads = query.shape[1]
        if extra := latent_heads(heads) - heads:
            query, query_rope = (F.pad(x, (0, 0, 0, extra)) for x in (query, query_rope))
        out, _, _ = torch_npu.npu_sparse_flash_attention(
            query.contiguous(),
            cache.key,
            cache.key,
            selection[:, None],
            scale,
            block_table=self.span.block_table,
            actual_seq_lengths_query=self.span.layout.query_start_loc[1:],
            actual_seq_lengths_kv=self.span.seq_lens,
            query_rope=query_rope.contiguous(),
            key_rope=cache.value,
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=CAUSAL,
            attention_mode=ABSORBED,
        )
        return out[:, :heads]


class FusedSparse(AscendSparse):
    """With no copy between attention and its up-projections."""

    def absorbed(
        self,
        query: Tensor,
        query_rope: Tensor,
        cache: KVCache,
        selection: Tensor,
        scale: float,
        key_up: Tensor,
        value_up: Tensor,
    ) -> Tensor:
        out = self.attend(fused_by_head(query, key_up), query_rope, cache, selection, scale)
        return fused_by_head(out, value_up)
