"""Sparse attention on Ascend. The operators read their lengths on the device.

So a captured call needs neither a task nor slack rows, and prefills take the same path as decodes.
"""

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend.attention import CAUSAL
from vllm_npu_spec.devices.ascend.limits import latent_heads
from vllm_npu_spec.ops.span import KVCache, Span
from vllm_npu_spec.ops.sparse import SparseAttention
from vllm_npu_spec.ops.ways import Ways, unless_torch

ABSORBED = 2  # the `attention_mode` of MLA
BY_HEAD, BY_TILE = 0, 2  # what has a scale of its own


class AscendSparse(SparseAttention):
    def __init__(self, span: Span, ways: Ways) -> None:
        super().__init__(span)
        self.ways, self.plain = ways, SparseAttention

    @unless_torch("indexer")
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

    @unless_torch("int8_indexer")
    def select_int8(
        self, query: Tensor, weights: Tensor, pages: Tensor, scales: Tensor, count: int
    ) -> Tensor:
        return torch_npu.npu_quant_lightning_indexer(
            query,
            pages,
            weights,
            torch.ones_like(weights),  # The query's scales are in the weights.
            scales[..., 0],
            BY_HEAD,
            BY_HEAD,
            actual_seq_lengths_query=self.span.layout.query_start_loc[1:],
            actual_seq_lengths_key=self.span.seq_lens,
            block_table=self.span.block_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=count,
            sparse_mode=CAUSAL,
        )[:, 0]

    @unless_torch("int8_attention")
    def attend_int8(
        self, query: Tensor, query_rope: Tensor, pages: Tensor, selection: Tensor, scale: float
    ) -> Tensor:
        (_, heads, width), whole = query.shape, torch.cat([query, query_rope], -1)
        if extra := latent_heads(heads) - heads:
            whole = F.pad(whole, (0, 0, 0, extra))
        return torch_npu.npu_kv_quant_sparse_flash_attention(
            whole,
            pages,
            pages,
            selection[:, None],
            scale,
            BY_TILE,
            BY_TILE,
            block_table=self.span.block_table,
            actual_seq_lengths_query=self.span.layout.query_start_loc[1:],
            actual_seq_lengths_kv=self.span.seq_lens,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=CAUSAL,
            attention_mode=ABSORBED,
        )[:, :heads, :width]

    @unless_torch("sparse_attention")
    def attend(
        self, query: Tensor, query_rope: Tensor, cache: KVCache, selection: Tensor, scale: float
    ) -> Tensor:
        return attend_to_selection(self.span, query, query_rope, cache, selection, 1, scale)


def attend_to_selection(
    span: Span,
    query: Tensor,
    query_rope: Tensor,
    cache: KVCache,
    selection: Tensor,
    run: int,
    scale: float,
) -> Tensor:
    """Each entry of the `selection` names a `run` of so many keys."""
    heads = query.shape[1]
    if extra := latent_heads(heads) - heads:
        query, query_rope = (F.pad(x, (0, 0, 0, extra)) for x in (query, query_rope))
    out, _, _ = torch_npu.npu_sparse_flash_attention(
        query.contiguous(),
        cache.key,
        cache.key,
        selection[:, None],
        scale,
        block_table=span.block_table,
        actual_seq_lengths_query=span.layout.query_start_loc[1:],
        actual_seq_lengths_kv=span.seq_lens,
        query_rope=query_rope.contiguous(),
        key_rope=cache.value,
        sparse_block_size=run,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=CAUSAL,
        attention_mode=ABSORBED,
    )
    return out[:, :heads]
