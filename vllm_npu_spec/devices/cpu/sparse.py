"""Sparse attention as two operators, which read the lengths and so skip the keys beyond them."""

from torch import Tensor

from vllm_npu_spec.devices.cpu.ops import as_op
from vllm_npu_spec.ops import sparse


@as_op
def select_keys(
    query: Tensor,
    weights: Tensor,
    pages: Tensor,
    scales: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    query_lens: Tensor,
    count: int,
) -> Tensor:
    lens = query_lens.tolist(), seq_lens.tolist()
    return sparse.select(query, weights, pages, scales, block_table, seq_lens, *lens, count)


@as_op
def attend_to_selection(
    query: Tensor,
    query_rope: Tensor,
    latent_pages: Tensor,
    rope_pages: Tensor | None,
    block_table: Tensor,
    owner: Tensor,
    selection: Tensor,
    seq_lens: Tensor,
    scale: float,
) -> Tensor:
    pages, used = (latent_pages, rope_pages), selection[:, : int(seq_lens.max())]
    return sparse.attend(query, query_rope, *pages, block_table, owner, used, scale)


class CpuSparse(sparse.SparseAttention):
    def _select(
        self, query: Tensor, weights: Tensor, pages: Tensor, scales: Tensor | None, count: int
    ) -> Tensor:
        span = self.span
        requests = span.block_table, span.seq_lens, span.layout.lens
        return select_keys(query, weights, pages, scales, *requests, count)

    def _attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latents: Tensor,
        ropes: Tensor | None,
        selection: Tensor,
        scale: float,
    ) -> Tensor:
        span = self.span
        keys = latents, ropes, span.block_table, span.layout.segment, selection, span.seq_lens
        return attend_to_selection(query, query_rope, *keys, scale)
