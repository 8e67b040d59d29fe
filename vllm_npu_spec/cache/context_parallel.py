"""Decode context parallelism: position p of every request is cached on rank p % size."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_dcp_group

from vllm_npu_spec.ops.paged import PagedAttention, merge
from vllm_npu_spec.ops.span import KVCache, Span


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def local_index(self, positions: Tensor) -> Tensor:
        return positions if self.size == 1 else positions // self.size

    def local_len(self, length: Any) -> Any:
        """How many of the first `length` positions this rank holds."""
        return (length + (self.size - 1 - self.rank)) // self.size

    def local_span(self, span: Span) -> tuple[Span, Tensor]:
        """This rank's part of `span`, and which of its tokens [T] have no key here.

        A causal mask over local keys is right for one query only. With more, the span is cut to
        the history, which all of them see; the caller adds the new tokens.
        """
        layout = span.layout
        if max(layout.host_lens) == 1:
            lens = self.local_len(span.seq_lens)
            bounds = span.seq_len_bounds.map(lambda ends: self.local_len(ends).clip(min=1))
            local = replace(span, seq_lens=lens.clamp(min=1), seq_len_bounds=bounds)
        else:
            lens = self.local_len(span.seq_lens - layout.lens).int()
            queries = np.array(layout.host_lens)
            bounds = span.seq_len_bounds.map(
                lambda ends: self.local_len(
                    ends - (layout.lens if isinstance(ends, Tensor) else queries)
                )
            )
            local = replace(span, seq_lens=lens, seq_len_bounds=bounds, causal=False)
        return local, (lens == 0)[layout.segment]

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        return get_dcp_group().all_gather(x.contiguous(), dim)

    def attend(
        self,
        paged: PagedAttention,
        keyless: Tensor,
        query: Tensor,
        query_rope: Tensor | None,
        cache: KVCache,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """This rank's heads over the keys of all ranks: (output, log-sum-exp)."""
        heads = query.shape[1]
        query = self.all_gather(query, 1)
        if query_rope is not None:
            query_rope = self.all_gather(query_rope, 1)
        out, lse = paged(query, cache, scale, query_rope=query_rope, with_lse=True)
        assert lse is not None
        lse = lse.masked_fill(keyless[:, None], -torch.inf)
        parts = self.all_gather(torch.cat([out.float(), lse[..., None]], -1)[None], 0)
        own = parts[:, :, self.rank * heads : (self.rank + 1) * heads]
        out, lse = merge(own[..., :-1], own[..., -1])
        return out.to(query.dtype), lse
