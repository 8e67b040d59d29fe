"""Attention whose captured calls need no update in a steady step.

GQA declares more keys than a request has, and a mask that the graph fills hides the rest. MLA takes
no such mask. It lists all its blocks for the sparse operator, which reads lengths on the device.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.ascend.attention import UNMASKED, attend_as_task
from vllm_npu_spec.devices.ascend.limits import BLOCK_SIZE, HEADROOM, MAX_CONTEXT
from vllm_npu_spec.devices.ascend.sparse import attend_to_selection
from vllm_npu_spec.ops.paged import PagedAttention, hidden_keys
from vllm_npu_spec.ops.span import Bounds, KVCache, Span


class Capacities:
    """The KV lengths that a pass declares. They change together, and as seldom as they can."""

    def __init__(self, bounds: Bounds, most: int) -> None:
        self._bounds, self._most = bounds, most
        self._declared = np.zeros(len(bounds.host()), np.int64)

    def __call__(self) -> list[int]:
        needed = np.minimum(self._bounds.host(), self._most)
        spare = self._declared - needed
        if spare.min() < 0 or spare.max() > 2 * HEADROOM:
            self._declared = np.minimum(needed + HEADROOM, self._most)
        return self._declared.tolist()


class MaskedAttention(PagedAttention):
    """For a graph, whose requests all have the same number of queries."""

    def __init__(self, span: Span) -> None:
        super().__init__(span)
        most = min(span.block_table.shape[1] * BLOCK_SIZE, MAX_CONTEXT)
        self._capacities = Capacities(span.seq_len_bounds, most)
        self._masks: dict[int | None, Tensor] = {}  # by window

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
        out, lse = self._attend(query, cache, scale, window, with_lse)
        return out.clone(), lse[..., 0].mT.clone().flatten(0, 1) if with_lse else None

    def into(
        self, output: Tensor, query: Tensor, cache: KVCache, scale: float, window: int | None
    ) -> Tensor:
        return output.copy_(self._attend(query, cache, scale, window, False)[0])

    def _attend(
        self, query: Tensor, cache: KVCache, scale: float, window: int | None, with_lse: bool
    ) -> tuple[Tensor, Tensor]:
        """The results are in memory that the next call reuses."""
        span, params = self.span, self.span.graph_params
        assert params
        batch, (_, heads, width) = len(span.seq_lens), query.shape
        shape = batch, len(query) // batch, heads, width
        # A task pins its tensors, so the layers of all graphs share these.
        rows = params.workspace.take("query", shape, query.dtype, query.device)
        rows.flatten(0, 1).copy_(query)
        if window not in self._masks:
            hidden = hidden_keys(span, BLOCK_SIZE, window, never_all=True)[:, None]
            mask = params.workspace.take(
                f"mask {window} {hidden.shape[-1]} {span.causal}",
                hidden.shape,
                torch.bool,
                query.device,
            )
            self._masks[window] = mask.copy_(hidden)
        options: dict[str, Any] = dict(
            atten_mask=self._masks[window],
            sparse_mode=UNMASKED,
            block_table=span.block_table,
            block_size=BLOCK_SIZE,
            num_query_heads=heads,
            num_key_value_heads=cache.key.shape[2],
            softmax_scale=scale,
            input_layout="BSND",
            return_softmax_lse=with_lse,
        )
        tensors = rows, cache.key.flatten(2), cache.value.flatten(2)
        shapes = shape, (batch, heads, shape[1], 1)
        out, lse = attend_as_task(
            params, tensors, shapes, options, self._capacities, is_steady=True
        )
        return out.flatten(0, 1), lse


class AllBlocksAttention(PagedAttention):
    """MLA on the sparse operator. It has no task at all, but each query reads the keys anew."""

    @cached_property
    def _selection(self) -> Tensor:
        """[T, columns] int32: the blocks that a query sees, and then -1."""
        span, layout = self.span, self.span.layout
        own = (span.seq_lens - layout.lens)[layout.segment] + layout.offset
        blocks = torch.arange(span.block_table.shape[1], dtype=torch.int32, device=own.device)
        return blocks.where(blocks * BLOCK_SIZE <= own[:, None], -1)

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
        assert query_rope is not None and not with_lse
        keys = cache, self._selection, BLOCK_SIZE
        return attend_to_selection(self.span, query, query_rope, *keys, scale), None
