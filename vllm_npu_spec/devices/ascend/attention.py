"""Fused attention on Ascend, which takes its lengths from the host.

The host knows only that a request's KV length L lies in [bound - slack, bound]. So the call gets
`bound` keys and `slack` extra query rows. Its causal mask ends at the last row, which means that
query i sees exactly its own keys when it is put in row i + slack - (bound - L). The device works
out those rows; the other rows are computed and dropped.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend.graph import Task
from vllm_npu_spec.devices.ascend.limits import latent_heads
from vllm_npu_spec.ops.graph_params import GraphParams
from vllm_npu_spec.ops.paged import Attended, ByHead, PagedAttention
from vllm_npu_spec.ops.span import KVCache, Span

UNMASKED, CAUSAL, BAND = 0, 3, 4  # the operator's `sparse_mode`
WITH_LSE = 1  # the `update_type` of a merge
MASK_SIZE = 2048  # whatever the real lengths
MAX_TRANSPOSED = 65_535  # heads times width, of an input that the matmul by head transposes

fused_attention = torch_npu.npu_fused_infer_attention_score_v2


def causal_mask(device: torch.device) -> Tensor:
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8).triu(1).to(device)


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lens: tuple[int, ...],
    seq_lens: tuple[int, ...],
    scale: float,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """With no cache the lengths never change, so a captured call needs no task."""
    out, lse = fused_attention(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        atten_mask=mask,
        actual_seq_qlen=list(accumulate(query_lens)),
        actual_seq_kvlen=list(accumulate(seq_lens)),
        num_query_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        softmax_scale=scale,
        input_layout="TND",
        sparse_mode=UNMASKED if mask is None else CAUSAL,
        return_softmax_lse=True,
    )
    return out, lse[..., 0]


def attend_as_task(
    graph_params: GraphParams,
    tensors: tuple[Tensor, Tensor, Tensor],
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    options: dict[str, Any],
    lengths: Callable[[], list[int]],
    is_steady: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, of those `shapes`, in memory that the next call reuses."""
    take = partial(graph_params.workspace.take, device=tensors[0].device)
    out = take("out", shapes[0], tensors[0].dtype)
    lse = take("lse", shapes[1] if options["return_softmax_lse"] else (1,), torch.float32)
    largest = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(
        *tensors, actual_seq_kvlen=lengths(), **options
    )
    workspace = take("workspace", largest.shape, largest.dtype)

    def launch(seq_lens: list[int]) -> None:
        fused_attention.out(
            *tensors, actual_seq_kvlen=seq_lens, workspace=workspace, out=[out, lse], **options
        )

    if graph_params.warm_up:
        launch(lengths())
    else:
        graph_params.tasks.append(Task(launch, lengths, is_steady))
    return out, lse


class AscendAttention(PagedAttention):
    def __init__(self, span: Span, mask: Tensor) -> None:
        super().__init__(span)
        layout, slack = span.layout, span.seq_len_bounds.slack
        assert span.causal or not slack, "slack rows rest on the causal mask"
        rows = np.array(layout.host_lens) + slack
        self._mask = mask if span.causal else None
        self._row_ends: list[int] = rows.cumsum().tolist()
        # A request with fewer keys than rows would have rows that see nothing.
        least = rows if span.causal else 0
        self._kv_lens = lambda: np.maximum(span.seq_len_bounds.host(), least).tolist()
        self._places: Tensor | None = None  # [T]: each query's row
        if slack:
            bounds = torch.maximum(span.seq_len_bounds.device(), layout.lens + slack)
            # A length outside its slack stays within the rows, and raises when the step is read.
            skipped = (slack - (bounds - span.seq_lens)).clamp(0, slack)
            first_rows = layout.query_start_loc[:-1] + skipped
            self._places = first_rows[layout.segment] + layout.segment * slack + layout.offset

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
        heads = query.shape[1]
        out, lse = self._rows(query, cache, scale, query_rope, window, with_lse)
        return self._pick(out)[:, :heads], self._pick(lse)[:, :heads, 0] if with_lse else None

    def _rows(
        self,
        query: Tensor,
        cache: KVCache,
        scale: float,
        query_rope: Tensor | None = None,
        window: int | None = None,
        with_lse: bool = False,
        layout: str = "TND",
    ) -> tuple[Tensor, Tensor]:
        """The results with slack rows and padded heads, in memory that the next call may reuse."""
        heads = query.shape[1]
        blocks, block_size, kv_heads, _ = cache.key.shape
        options: dict[str, Any] = {}
        if query_rope is None:
            key, value = cache.key.flatten(2), cache.value.flatten(2)
            width = cache.value.shape[-1]
        else:
            if extra := latent_heads(heads) - heads:
                query, query_rope = (F.pad(x, (0, 0, 0, extra)) for x in (query, query_rope))
            key = value = cache.key.view(blocks, 1, block_size, -1)
            width = key.shape[-1]
            options["query_rope"] = self._spread("query_rope", query_rope)
            options["key_rope"] = cache.value.view(blocks, 1, block_size, -1)
        if window is not None:
            options.update(sparse_mode=BAND, pre_tokens=window - 1, next_tokens=0)
        else:
            options.update(sparse_mode=CAUSAL if self.span.causal else UNMASKED)
        query = self._spread("query", query)
        options.update(
            atten_mask=self._mask,
            actual_seq_qlen=self._row_ends,
            block_table=self.span.block_table,
            block_size=block_size,
            num_query_heads=query.shape[1],
            num_key_value_heads=kv_heads,
            softmax_scale=scale,
            input_layout=layout,
            return_softmax_lse=with_lse,
        )
        return self._attend((query, key, value), width, options)

    def _attend(
        self, tensors: tuple[Tensor, Tensor, Tensor], width: int, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        graph_params, query = self.span.graph_params, tensors[0]
        if graph_params is None:
            return fused_attention(*tensors, actual_seq_kvlen=self._kv_lens(), **options)
        rows, heads = query.shape[:2]
        leading = (heads, rows) if options["input_layout"] == "TND_NTD" else (rows, heads)
        shapes = (*leading, width), (rows, heads, 1)
        return attend_as_task(graph_params, tensors, shapes, options, self._kv_lens)

    def _spread(self, name: str, query: Tensor) -> Tensor:
        """Put the queries in their rows. A task pins its tensors, so layers share one."""
        graph_params, shape = self.span.graph_params, (self._row_ends[-1], *query.shape[1:])
        if graph_params is not None:
            rows = graph_params.workspace.take(name, shape, query.dtype, query.device)
            if graph_params.warm_up:  # No query is ever put in some of the rows.
                rows.zero_()
        elif self._places is not None:
            rows = query.new_zeros(shape)
        else:
            return query.contiguous()
        if self._places is None:
            return rows.copy_(query)
        return rows.index_copy_(0, self._places, query)

    def _pick(self, rows: Tensor) -> Tensor:
        if self._places is not None:
            return rows.index_select(0, self._places)
        return rows if self.span.graph_params is None else rows.clone()


class DirectAttention(AscendAttention):
    """With no copy between the operator's rows and the layer that reads them."""

    def into(
        self, output: Tensor, query: Tensor, cache: KVCache, scale: float, window: int | None
    ) -> Tensor:
        rows, _ = self._rows(query, cache, scale, window=window)
        if self._places is None:
            return output.copy_(rows)
        return torch.index_select(rows, 0, self._places, out=output)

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
        query = by_head(query, key_up)
        out, _ = self._rows(query, cache, scale, query_rope, layout="TND_NTD")
        rows = fused_by_head(out[: len(value_up)], value_up, heads_first=True)
        return rows if self._places is None else rows.index_select(0, self._places)


def fused_by_head(x: Tensor, weight: Tensor, heads_first: bool = False) -> Tensor:
    """`by_head` in one launch. With `heads_first`, `x` is [H, T, in]."""
    order = [0, 1, 2] if heads_first else [1, 0, 2]
    return torch_npu.npu_transpose_batchmatmul(
        x, weight, perm_x1=order, perm_x2=[0, 1, 2], perm_y=[1, 0, 2]
    )


def merge(a: Attended, b: Attended) -> Attended:
    outs, lses = [a[0].flatten(0, 1), b[0].flatten(0, 1)], [a[1].flatten(), b[1].flatten()]
    out, lse = torch_npu.npu_attention_update(lses, outs, WITH_LSE)
    return out.view(a[0].shape), lse.view(a[1].shape)
