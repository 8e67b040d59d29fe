"""Torch's own operators in static shapes, for a card on which a faster way has failed.

The reference kernels read tensors on the host. These can be captured, at the price of more work.
"""

import torch
from torch import Tensor

from vllm_npu_spec.ops.finite import finite
from vllm_npu_spec.ops.kernels import Experts, Kernels
from vllm_npu_spec.ops.packed import Packed
from vllm_npu_spec.ops.paged import PagedAttention, hidden_keys
from vllm_npu_spec.ops.reference import expert
from vllm_npu_spec.ops.span import KVCache, Span


class StaticAttention(PagedAttention):
    """In a graph, each request reads every column of its block table."""

    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self._hidden: dict[int | None, Tensor] = {}  # by window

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
        span, (_, block_size, kv_heads, _) = self.span, cache.key.shape
        if span.graph_params is None:
            return super().__call__(query, cache, scale, query_rope=query_rope, window=window)
        if window not in self._hidden:
            self._hidden[window] = hidden_keys(span, block_size, window)
        whole = query if query_rope is None else torch.cat([query, query_rope], -1)
        by_request = whole.float().unflatten(0, (len(span.seq_lens), -1))
        outs, lses = [], []
        for rows, blocks, hidden in zip(
            by_request, span.block_table, self._hidden[window], strict=True
        ):
            key, value = (x.index_select(0, blocks).flatten(0, 1).float() for x in cache)
            if query_rope is not None:
                key, value = torch.cat([key, value], -1), key
            scores = torch.einsum("qhgd,khd->qhgk", rows.unflatten(1, (kv_heads, -1)), key)
            scores = (scores * scale).masked_fill(hidden[:, None, None], -torch.inf)
            out = torch.einsum("qhgk,khd->qhgd", finite(scores.softmax(-1)), value)
            outs.append(out.flatten(1, 2))
            lses.append(scores.logsumexp(-1).flatten(1))
        return torch.cat(outs).to(query.dtype), torch.cat(lses)


def _every_expert(
    gate_up: Tensor,
    down: Tensor,
    biases: tuple[Tensor, ...],
    first: int,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for index in range(len(down)):
        share = (weights * (ids == first + index)).sum(-1, keepdim=True)
        out = out + torch.where(share != 0, expert(gate_up, down, biases, index, x) * share, 0)
    return out.to(x.dtype)


def unpack_in_float16(values: Tensor) -> Tensor:
    """As `int8.unpack`, without the right shift that would leave Ascend's AI Cores."""
    byte = values.view(torch.int8).half()
    if values.dtype == torch.int8:
        return byte
    high = (byte / 16).floor()
    low = byte - 16 * ((byte + 8) / 16).floor()
    return torch.stack([low, high], -2).flatten(-3, -2)


class StaticKernels(Kernels):
    def int8_product(self, x: Tensor, values: Tensor) -> Tensor:
        return x.float() @ unpack_in_float16(values).float().T

    def plan_attention(self, span: Span, latent: bool = False) -> PagedAttention:
        return StaticAttention(span)

    def write_kv(self, key: Tensor, value: Tensor, cache: KVCache, slot_mapping: Tensor) -> None:
        """A token without a slot writes zeros to block 0, which no request owns."""
        slots, skipped = slot_mapping.clamp(min=0).long(), (slot_mapping < 0)[:, None, None]
        for pages, new in zip(cache, (key, value), strict=True):
            pages.flatten(0, 1).index_copy_(0, slots, finite(new).masked_fill(skipped, 0))

    def pack_experts(self, gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
        return Packed(_every_expert, gate_up, down, (), first)

    def pack_biased_experts(
        self, gate_up: Tensor, down: Tensor, biases: tuple[Tensor, Tensor], first: int, total: int
    ) -> Experts:
        return Packed(_every_expert, gate_up, down, biases, first)


class CardKernels(StaticKernels):
    """A card's kernels, each of which falls back on `plain` by `unless_torch`."""

    plain = StaticKernels
