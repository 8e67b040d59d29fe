"""Sparse attention in plain torch, which a graph can hold. T counts tokens and H heads.

An indexer scores each cached token for a query, and MLA attends to the best ones. A selection is
[T, count] int32: positions in the query's own request, and then -1 where it has too few.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.int8_cache import unpack
from vllm_npu_spec.ops.span import KVCache, Span

WORKING_SET = 1 << 25  # floats that are worked on at a time, which bounds a long prefill's memory


class SparseAttention:
    """Over one causal span. Made once for a pass, and called by each layer."""

    def __init__(self, span: Span) -> None:
        self.span = span

    def select(self, query: Tensor, weights: Tensor, pages: Tensor, count: int) -> Tensor:
        """The keys with the highest sums, over heads, of `weights` [T, H] * ReLU(query . key).

        `query` is [T, H, width], and `pages` [blocks, block size, 1, width].
        """
        return self._select(query, weights, pages, None, count)

    def select_int8(
        self, query: Tensor, weights: Tensor, pages: Tensor, scales: Tensor, count: int
    ) -> Tensor:
        """The query and the pages are int8. `weights` and the keys' `scales` are float16."""
        return self._select(query, weights, pages, scales, count)

    def _select(
        self, query: Tensor, weights: Tensor, pages: Tensor, scales: Tensor | None, count: int
    ) -> Tensor:
        span = self.span
        if span.graph_params is None:
            bounds = span.seq_len_bounds.host().tolist()
        else:  # A graph must serve every length.
            bounds = [span.block_table.shape[1] * pages.shape[1]] * len(span.seq_lens)
        requests = span.block_table, span.seq_lens, span.layout.host_lens, bounds
        return select(query, weights, pages, scales, *requests, count)

    def attend(
        self, query: Tensor, query_rope: Tensor, cache: KVCache, selection: Tensor, scale: float
    ) -> Tensor:
        """MLA over the selected keys, from [T, H, latent] to the same."""
        return self._attend(query, query_rope, cache.key, cache.value, selection, scale)

    def attend_int8(
        self, query: Tensor, query_rope: Tensor, pages: Tensor, selection: Tensor, scale: float
    ) -> Tensor:
        """The pages are packed as `int8_cache.py` says."""
        return self._attend(query, query_rope, pages, None, selection, scale)

    def _attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latents: Tensor,
        ropes: Tensor | None,
        selection: Tensor,
        scale: float,
    ) -> Tensor:
        table, owner = self.span.block_table, self.span.layout.segment
        return attend(query, query_rope, latents, ropes, table, owner, selection, scale)


def select(
    query: Tensor,
    weights: Tensor,
    pages: Tensor,
    scales: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    query_lens: Sequence[int],
    bounds: Sequence[int],
    count: int,
) -> Tensor:
    """`bounds` are no less than `seq_lens`, and set how many keys are scored."""
    (_, heads, width), block_size = query.shape, pages.shape[1]
    selection = query.new_empty((len(query), count), dtype=torch.int32)
    for requests, tokens, reach in _groups(query_lens, bounds, heads, width):
        blocks = block_table[requests, : -(-reach // block_size)]
        keys = pages.index_select(0, blocks.flatten()).view(len(blocks), -1, width).float()
        if scales is not None:
            keys *= scales.index_select(0, blocks.flatten()).view(len(blocks), -1, 1)
        queries, shares, chosen = (
            x[tokens].unflatten(0, (len(blocks), -1)) for x in (query, weights, selection)
        )
        length, positions = queries.shape[1], torch.arange(keys.shape[1], device=keys.device)
        own = seq_lens[requests, None] + torch.arange(-length, 0, device=keys.device)
        step = max(1, WORKING_SET // (len(blocks) * heads * len(positions)))
        for first in range(0, length, step):
            part = slice(first, first + step)
            products = (queries[:, part].float().flatten(1, 2) @ keys.mT).relu_()
            scores = shares[:, part, None].float() @ products.unflatten(1, (-1, heads))
            last = own[:, part, None]
            scores = scores[:, :, 0].masked_fill(positions > last, -torch.inf)
            best = scores.topk(min(count, len(positions))).indices.int()
            best = best.where(best <= last, -1)
            chosen[:, part] = F.pad(best, (0, count - best.shape[-1]), value=-1)
    return selection


def _groups(
    query_lens: Sequence[int], bounds: Sequence[int], heads: int, width: int
) -> Iterator[tuple[slice, slice, int]]:
    """Neighbours with queries of one length are scored together: (requests, tokens, most keys)."""
    request = token = 0
    for length, run in groupby(query_lens):
        end = request + len(list(run))
        size = max(1, WORKING_SET // ((length * heads + width) * max(bounds[request:end])))
        for first in range(request, end, size):
            requests = slice(first, min(first + size, end))
            tokens = slice(token, token + length * (requests.stop - first))
            yield requests, tokens, max(bounds[requests])
            token = tokens.stop
        request = end


def attend(
    query: Tensor,
    query_rope: Tensor,
    latent_pages: Tensor,
    rope_pages: Tensor | None,
    block_table: Tensor,
    owner: Tensor,
    selection: Tensor,
    scale: float,
) -> Tensor:
    block_size, (_, heads, width) = latent_pages.shape[1], query.shape
    out = query.new_empty(query.shape)
    step = max(1, WORKING_SET // (selection.shape[1] * (width + heads)))
    for first in range(0, len(query), step):
        part = slice(first, first + step)
        # An unused place reads the request's own first key: a stranger's NaN would spread.
        positions = selection[part].clamp(min=0).long()
        blocks = block_table.index_select(0, owner[part]).gather(1, positions // block_size)
        slots = (blocks * block_size + positions % block_size).flatten()
        latents, *rest = (
            pages.flatten(0, 2).index_select(0, slots).unflatten(0, positions.shape)
            for pages in (latent_pages, rope_pages)
            if pages is not None
        )
        latents, ropes = (
            (latents.float(), rest[0].float()) if rest else unpack(latents, width, query.dtype)
        )
        scores = (query[part].float() @ latents.mT + query_rope[part].float() @ ropes.mT) * scale
        scores = scores.masked_fill(selection[part, None] < 0, -torch.inf)
        out[part] = scores.softmax(-1) @ latents
    return out
