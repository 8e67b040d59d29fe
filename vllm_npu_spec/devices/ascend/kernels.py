"""The kernel interface on torch_npu's operators."""

import torch
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend import int8
from vllm_npu_spec.devices.ascend.attention import (
    AscendAttention,
    FusedAttention,
    causal_mask,
    dense_attention,
    merge,
)
from vllm_npu_spec.devices.ascend.delta import AscendDeltaRule
from vllm_npu_spec.devices.ascend.experts import (
    LocalExperts,
    fused_route,
    grouped_experts,
    grouped_linear,
)
from vllm_npu_spec.devices.ascend.latents import FusedLatents
from vllm_npu_spec.devices.ascend.sparse import AscendSparse, FusedSparse
from vllm_npu_spec.ops.block import BlockAttention, SplitBlock
from vllm_npu_spec.ops.delta import DeltaRule
from vllm_npu_spec.ops.finite import finite
from vllm_npu_spec.ops.int8 import Int8Weight, StaticInput
from vllm_npu_spec.ops.kernels import Experts, Int8Norm, Kernels, Latents, Routing
from vllm_npu_spec.ops.packed import Packed
from vllm_npu_spec.ops.paged import Attended, PagedAttention
from vllm_npu_spec.ops.span import KVCache, Layout, Span
from vllm_npu_spec.ops.sparse import SparseAttention


class AscendKernels(Kernels):
    fused = True
    pack_int8_linear = staticmethod(int8.pack_linear)

    def __init__(self, device: torch.device) -> None:
        self._mask = causal_mask(device)

    def plan_attention(self, span: Span) -> PagedAttention:
        return (FusedAttention if self.fused else AscendAttention)(span, self._mask)

    def plan_block(self, span: Span, window: int | None) -> BlockAttention:
        return SplitBlock(self, span, window)  # Slack rows rest on the causal mask.

    def plan_sparse(self, span: Span) -> SparseAttention:
        return (FusedSparse if self.fused else AscendSparse)(span)

    def plan_latents(self, positions: Tensor, slot_mapping: Tensor, table: Tensor) -> Latents:
        return (FusedLatents if self.fused else Latents)(self, positions, slot_mapping, table)

    def plan_delta(self, layout: Layout, decodes: int, places: Tensor, scratch: int) -> DeltaRule:
        return (AscendDeltaRule if self.fused else DeltaRule)(layout, decodes, places, scratch)

    def write_kv(self, key: Tensor, value: Tensor, cache: KVCache, slot_mapping: Tensor) -> None:
        # The operator adds its mask to the scores, so a NaN in a hidden key spreads too. Slack rows
        # also reach past a request's keys, into what a block's last owner left.
        key, value = (finite(x).contiguous() for x in (key, value))
        torch_npu.npu_scatter_pa_kv_cache(key, value, *cache, slot_mapping, cache_mode="Norm")

    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
    ) -> tuple[Tensor, Tensor]:
        lens = layout.host_lens
        return dense_attention(query, finite(key), finite(value), lens, lens, scale, self._mask)

    def history_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_lens: tuple[int, ...],
        seq_lens: tuple[int, ...],
        scale: float,
    ) -> Attended:
        return dense_attention(query, key, value, query_lens, seq_lens, scale, None)

    def merge_attention(self, a: Attended, b: Attended) -> Attended:
        return merge(a, b) if self.fused else super().merge_attention(a, b)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch_npu.npu_rms_norm(x, weight, eps)[0]

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
        return normed, total

    def swiglu(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x)

    def rope(
        self, positions: Tensor, query: Tensor, key: Tensor, table: Tensor, head: int, neox: bool
    ) -> tuple[Tensor, Tensor]:
        return torch_npu.npu_mrope(
            positions,
            query.contiguous(),
            key.contiguous(),
            table,
            head,
            mrope_section=[0, 0, 0],
            rotary_mode="half" if neox else "interleave",
        )

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return fused_route(logits, routing) or super().route(logits, routing)

    def pack_experts(self, gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
        local = LocalExperts(range(first, first + len(down)), total, self.fused)
        linears = (Packed(grouped_linear, weight) for weight in (gate_up, down))
        return Packed(grouped_experts, *linears, local)

    def pack_int8_norm(
        self, weight: Tensor, eps: float, static: StaticInput | None
    ) -> Int8Norm | None:
        return int8.pack_norm(weight, eps, static) if self.fused else None

    def pack_int8_experts(
        self, gate_up: Int8Weight, down: Int8Weight, first: int, total: int
    ) -> Experts:
        local = LocalExperts(range(first, first + len(down.values)), total, self.fused)
        return int8.pack_experts(gate_up, down, local)
