"""Paged attention that reads the pages in place, with an online softmax.

The queries that share a KV head go into the lanes of a panel, so K + 1 tokens cost what one does.
"""

import numpy as np
import torch
from numba import float32, njit, prange
from torch import Tensor

from vllm_npu_spec.devices.cpu.ops import as_op, compiled_op
from vllm_npu_spec.devices.cpu.rowwise import PAGES, exp
from vllm_npu_spec.devices.cpu.tile import LANES, multiply
from vllm_npu_spec.ops import reference
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.span import KVCache

LOWEST = np.float32(-3e38)  # stands for -inf where two of them are subtracted


@njit(error_model="numpy")
def _attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    blocks: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One head's pages [blocks, size, width] and `queries` [width, LANES], already scaled.

    A lane sees the keys from its begin to its end. Returns the weighted values [width, LANES],
    the sum of the weights, and the score that has weight 1.
    """
    size, width = keys.shape[1:]
    latent = len(queries) > width
    sums = np.zeros((width if latent else values.shape[2], LANES), np.float32)
    scores = np.empty((size, LANES), np.float32)
    total, shrink = np.zeros(LANES, np.float32), np.empty(LANES, np.float32)
    peak, before = np.full(LANES, LOWEST), np.full(LANES, LOWEST)
    end = ends.max()
    for first in range(begins.min() // size * size, end, size):
        block, count = blocks[first // size], min(size, end - first)
        key, value, weights = keys[block, :count], values[block, :count], scores[:count]
        weights[:] = 0
        multiply(weights, key, (queries[:width],))
        if latent:
            multiply(weights, value, (queries[width:],))
        for i in range(count):
            for lane in range(LANES):
                seen = (begins[lane] <= first + i) & (first + i < ends[lane])
                weights[i, lane] = weights[i, lane] if seen else float32(-np.inf)
                peak[lane] = max(peak[lane], weights[i, lane])
        for lane in range(LANES):
            shrink[lane] = exp(before[lane] - peak[lane])
            before[lane] = peak[lane]
            total[lane] *= shrink[lane]
        for i in range(count):
            for lane in range(LANES):
                weights[i, lane] -= peak[lane]
        flat = weights.reshape(-1)
        for i in range(len(flat)):
            flat[i] = exp(flat[i])
        for i in range(count):
            for lane in range(LANES):
                total[lane] += weights[i, lane]
        for i in range(len(sums)):
            for lane in range(LANES):
                sums[i, lane] *= shrink[lane]
        multiply(sums, (key if latent else value).T, (weights,))
    return sums, total, peak


@njit(error_model="numpy")
def _run_panel(
    out: np.ndarray,
    lse: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    blocks: np.ndarray,
    first: int,
    length: int,
    scale: np.float32,
    causal: int,
    window: int,
) -> None:
    """One request's `query` [tokens, group, width]: up to LANES of its vectors, from `first`."""
    tokens, group, width = query.shape
    used = min(LANES, tokens * group - first)
    queries = np.zeros((width, LANES), np.float32)
    begins, ends = np.full(LANES, length), np.zeros(LANES, np.int64)
    for lane in range(used):
        token, head = divmod(first + lane, group)
        for i in range(width):
            queries[i, lane] = query[token, head, i] * scale
        ends[lane] = length - (tokens - 1 - token if causal else 0)
        begins[lane] = max(0, ends[lane] - window) if causal and window else 0
    sums, total, peak = _attend(queries, keys, values, blocks, begins, ends)
    for lane in range(used):
        token, head = divmod(first + lane, group)
        lse[token, head] = peak[lane] + np.log(total[lane])
        for i in range(len(sums)):
            out[token, head, i] = sums[i, lane] / total[lane] if total[lane] else 0


@compiled_op(
    f"f4[:, :, ::1], f4[:, ::1], f4[:, :, :], {PAGES}, {PAGES}, i4[:, :], i4[:], i4[:], f4, i8, i8",
    outputs=2,
    parallel=True,
)
def attend_pages(
    out: np.ndarray,
    lse: np.ndarray,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    block_table: np.ndarray,
    starts: np.ndarray,
    seq_lens: np.ndarray,
    scale: np.float32,
    causal: int,
    window: int,
) -> None:
    kv_heads = keys.shape[2]
    group = query.shape[1] // kv_heads
    panels = [
        (request, first)
        for request in range(len(seq_lens))
        for first in range(0, (starts[request + 1] - starts[request]) * group, LANES)
    ]
    # Head by head, so that each thread's share has long and short requests alike.
    for task in prange(kv_heads * len(panels)):
        head, panel = divmod(np.int64(task), len(panels))
        request, first = panels[panel]
        tokens = slice(starts[request], starts[request + 1])
        heads = slice(head * group, (head + 1) * group)
        _run_panel(
            out[tokens, heads],
            lse[tokens, heads],
            query[tokens, heads],
            keys[:, :, head],
            values[:, :, head],
            block_table[request],
            first,
            seq_lens[request],
            scale,
            causal,
            window,
        )


_in_half_precision = as_op(reference.paged_attention)


class CpuAttention(PagedAttention):
    def __call__(
        self,
        query: Tensor,
        cache: KVCache,
        scale: float,
        *,
        query_rope: Tensor | None = None,
        window: int | None = None,
        with_lse: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        span = self.span
        pages = *cache, span.block_table, span.layout.query_start_loc, span.seq_lens
        if query.dtype != torch.float32:
            return _in_half_precision(query, query_rope, *pages, scale, span.causal, window)
        width = (cache.value if query_rope is None else cache.key).shape[-1]
        if query_rope is not None:
            query = torch.cat([query, query_rope], -1)
        out, lse = query.new_empty((*query.shape[:2], width)), query.new_empty(query.shape[:2])
        attend_pages(out, lse, query, *pages, scale, int(span.causal), window or 0)
        return out, lse
