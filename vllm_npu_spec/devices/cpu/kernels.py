"""The CPU's kernels."""

import torch
from torch import Tensor

from vllm_npu_spec.devices import reference
from vllm_npu_spec.devices.cpu import int8
from vllm_npu_spec.devices.cpu.ops import as_op
from vllm_npu_spec.devices.kernels import Experts, Kernels, Linear, PagedAttention
from vllm_npu_spec.devices.span import KVCache, Span


def filter_rows(logits: Tensor, k: Tensor, p: Tensor) -> None:
    """Sort only the rows that have a filter."""
    rows = ((k < logits.shape[1]) | (p < 1)).nonzero()[:, 0]
    if len(rows):
        logits[rows] = Kernels().top_k_top_p(logits[rows], k[rows], p[rows])


_paged_attention = as_op(reference.paged_attention)
_write_kv = as_op(reference.write_kv, mutates=("key_pages", "value_pages"))
_experts = as_op(reference.experts)
_filter_rows = as_op(filter_rows, mutates=("logits",))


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
        pages = *cache, span.block_table, span.layout.starts, span.kv_lens
        return _paged_attention(query, query_rope, *pages, scale, span.causal, window)


class CpuKernels(Kernels):
    int8_product = staticmethod(int8.product)
    pack_int8_experts = staticmethod(int8.pack_experts)

    def plan_attention(self, span: Span) -> PagedAttention:
        return CpuAttention(span)

    def write_kv(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        _write_kv(key, value, *cache, slots)

    def pack_linear(self, weight: Tensor) -> Linear:
        if weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
            return super().pack_linear(weight)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 4)
        return lambda x, bias: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")

    def pack_experts(self, gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
        return lambda x, weights, ids: _experts(x, weights, ids, gate_up, down, first)

    def top_k_top_p(self, logits: Tensor, k: Tensor, p: Tensor) -> Tensor:
        _filter_rows(logits, k, p)
        return logits
