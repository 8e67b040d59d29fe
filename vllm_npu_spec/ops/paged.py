"""Attention over the paged cache. T counts tokens and H query heads."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_npu_spec.ops import reference
from vllm_npu_spec.ops.span import KVCache, Span

Attended = tuple[Tensor, Tensor]  # output [T, H, width], log-sum-exp [T, H] float32
ByHead = Callable[[Tensor, Tensor], Tensor]  # the device's `by_head`


class PagedAttention:
    """Attention over one span. Made once for a pass, and called by each layer."""

    def __init__(self, span: Span) -> None:
        self.span = span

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
        """Reads. Return the output [T, H, width] and, if asked, the log-sum-exp [T, H] float32.

        `query_rope` selects MLA: it meets `cache.value`, and the latents serve as values too.
        A query that sees no key gets zeros and a log-sum-exp that is not finite.
        """
        span = self.span
        pages = *cache, span.block_table, span.layout.query_start_loc, span.seq_lens
        return reference.paged_attention(query, query_rope, *pages, scale, span.causal, window)

    def into(
        self, output: Tensor, query: Tensor, cache: KVCache, scale: float, window: int | None
    ) -> Tensor:
        """GQA, with the result in the contiguous `output`."""
        return output.copy_(self(query, cache, scale, window=window)[0])

    def absorbed(
        self,
        query: Tensor,
        query_rope: Tensor,
        cache: KVCache,
        scale: float,
        key_up: Tensor,
        value_up: Tensor,
        by_head: ByHead,
    ) -> Tensor:
        """MLA between its up-projections, [H, width, latent] and [H, latent, width]."""
        out, _ = self(by_head(query, key_up), cache, scale, query_rope=query_rope)
        return by_head(out, value_up)


def hidden_keys(span: Span, block_size: int, window: int | None, never_all: bool = False) -> Tensor:
    """[B, queries, all keys that the block table can name] bool, for requests of one length."""
    count, device = span.layout.host_lens[0], span.seq_lens.device
    keys = torch.arange(span.block_table.shape[1] * block_size, dtype=torch.int32, device=device)
    back = torch.arange(-count, 0, dtype=torch.int32, device=device)
    last = (span.seq_lens[:, None] + (back if span.causal else back.clamp(min=-1)))[..., None]
    if never_all:  # A row of padding may have no key.
        last = last.clamp(min=0)
    return keys > last if window is None else (keys > last) | (keys <= last - window)


def merge(outs: Tensor, lses: Tensor) -> Attended:
    """Join attention over disjoint keys, from [parts, T, H, width] and [parts, T, H].

    A part without keys has no weight, whether it reports -inf or, as Ascend does, +inf.
    """
    empty = ~(lses.abs() < torch.inf)
    lses = lses.masked_fill(empty, torch.finfo(lses.dtype).min)
    weighted = outs.masked_fill(empty[..., None], 0) * lses.softmax(0)[..., None]
    return weighted.sum(0).to(outs.dtype), lses.logsumexp(0)


def merge_pair(a: Attended, b: Attended) -> Attended:
    return merge(torch.stack([a[0], b[0]]), torch.stack([a[1], b[1]]))
