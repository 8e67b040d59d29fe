"""The kernel interface on torch_npu's operators."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from torch_npu import npu

from vllm_npu_spec.devices.ascend import binding, int8
from vllm_npu_spec.devices.ascend.attention import (
    MAX_TRANSPOSED,
    AscendAttention,
    DirectAttention,
    causal_mask,
    dense_attention,
    fused_by_head,
    merge,
)
from vllm_npu_spec.devices.ascend.delta import AscendDeltaRule
from vllm_npu_spec.devices.ascend.dispatch import Dispatch, most_tokens
from vllm_npu_spec.devices.ascend.experts import (
    LocalExperts,
    biased_linear,
    clamped_swiglu,
    fused_route,
    grouped_experts,
    grouped_linear,
)
from vllm_npu_spec.devices.ascend.latents import FusedLatents
from vllm_npu_spec.devices.ascend.limits import ENCODER_HEAD_SIZES, MAX_REQUESTS
from vllm_npu_spec.devices.ascend.masked import AllBlocksAttention, MaskedAttention
from vllm_npu_spec.devices.ascend.sparse import AscendSparse
from vllm_npu_spec.devices.ascend.ways import OFFERS
from vllm_npu_spec.ops.block import BlockAttention, SplitBlock
from vllm_npu_spec.ops.delta import DeltaRule
from vllm_npu_spec.ops.finite import finite
from vllm_npu_spec.ops.int8 import Int8Weight, StaticInput
from vllm_npu_spec.ops.kernels import Experts, Int8Norm, Latents, Linear, Routing
from vllm_npu_spec.ops.packed import Packed
from vllm_npu_spec.ops.paged import Attended, PagedAttention
from vllm_npu_spec.ops.span import KVCache, Layout, Span
from vllm_npu_spec.ops.sparse import SparseAttention
from vllm_npu_spec.ops.static import CardKernels, StaticAttention
from vllm_npu_spec.ops.ways import TORCH, Ways, unless_torch


class AscendKernels(CardKernels):
    def __init__(self, device: torch.device) -> None:
        self.ways, self._mask = Ways.unproved(OFFERS), causal_mask(device)
        self._side: Any = None  # the second stream, once it is needed
        self._main: Any = None  # the first, from a fork to its join

    def plan_attention(self, span: Span, latent: bool = False) -> PagedAttention:
        way = self._way_of(span, latent)
        if way in ("rows", "rows_direct"):
            return (AscendAttention if way == "rows" else DirectAttention)(span, self._mask)
        return {"masked": MaskedAttention, "sparse": AllBlocksAttention, TORCH: StaticAttention}[
            way
        ](span)

    def _way_of(self, span: Span, latent: bool) -> str:
        if span.graph_params is None:
            return self.ways.of("eager_attention")
        return self.ways.of("latent_attention" if latent else "attention", len(span.seq_lens))

    def plan_block(self, span: Span, window: int | None) -> BlockAttention:
        if self._way_of(span, False).startswith("rows"):  # They rest on the causal mask.
            return SplitBlock(self, span, window)
        return super().plan_block(span, window)

    def plan_sparse(self, span: Span) -> SparseAttention:
        return AscendSparse(span, self.ways)

    @unless_torch("quantize")
    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch_npu.npu_dynamic_quant(x.contiguous())

    @unless_torch("latents")
    def plan_latents(self, positions: Tensor, slot_mapping: Tensor, table: Tensor) -> Latents:
        return FusedLatents(self, positions, slot_mapping, table)

    @unless_torch("delta")
    def plan_delta(self, layout: Layout, decodes: int, places: Tensor, scratch: int) -> DeltaRule:
        return AscendDeltaRule(layout, decodes, places, scratch)

    @unless_torch("write_kv")
    def write_kv(self, key: Tensor, value: Tensor, cache: KVCache, slot_mapping: Tensor) -> None:
        # The operator adds its mask to the scores, so a NaN in a hidden key spreads too. Slack rows
        # also reach past a request's keys, into what a block's last owner left.
        key, value = (finite(x).contiguous() for x in (key, value))
        torch_npu.npu_scatter_pa_kv_cache(key, value, *cache, slot_mapping, cache_mode="Norm")

    @unless_torch("dense_attention")
    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
    ) -> tuple[Tensor, Tensor]:
        lens = layout.host_lens
        return dense_attention(query, finite(key), finite(value), lens, lens, scale, self._mask)

    @unless_torch("dense_attention")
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

    @unless_torch("encoder_attention")
    def encoder_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lens: list[int], scale: float
    ) -> Tensor:
        """Zeros fill each head to a size that the operator takes, and change no score."""
        size = query.shape[2]
        if size > max(ENCODER_HEAD_SIZES) or len(lens) > MAX_REQUESTS:
            return super().encoder_attention(query, key, value, lens, scale)
        padding, runs = (0, min(n for n in ENCODER_HEAD_SIZES if n >= size) - size), tuple(lens)
        query, key, value = (F.pad(x, padding) for x in (query, key, value))
        return dense_attention(query, key, value, runs, runs, scale, None)[0][..., :size]

    @unless_torch("merge")
    def merge_attention(self, a: Attended, b: Attended) -> Attended:
        return merge(a, b)

    @unless_torch("by_head")
    def by_head(self, x: Tensor, weight: Tensor) -> Tensor:
        fits = x.shape[1] * x.shape[2] <= MAX_TRANSPOSED
        return fused_by_head(x, weight) if fits else super().by_head(x, weight)

    @unless_torch("rms_norm")
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return torch_npu.npu_rms_norm(x, weight, eps)[0]

    @unless_torch("add_rms_norm")
    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, eps)
        return normed, total

    @unless_torch("swiglu")
    def swiglu(self, x: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(x)

    @unless_torch("rope")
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

    @unless_torch("route")
    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return fused_route(logits, routing) or super().route(logits, routing)

    @unless_torch("experts")
    def pack_experts(self, gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
        local = LocalExperts(
            range(first, first + len(down)), total, self.ways.of("experts") != "grouped"
        )
        linears = (Packed(grouped_linear, weight) for weight in (gate_up, down))
        return Packed(grouped_experts, *linears, torch_npu.npu_swiglu, local)

    @unless_torch("biased_experts")
    def pack_biased_experts(
        self, gate_up: Tensor, down: Tensor, biases: tuple[Tensor, Tensor], first: int, total: int
    ) -> Experts:
        skips = self.ways.of("biased_experts") != "grouped"
        local = LocalExperts(range(first, first + len(down)), total, skips)
        linears = (
            Packed(biased_linear, weight, bias.float() if bias.dtype == torch.bfloat16 else bias)
            for weight, bias in zip((gate_up, down), biases, strict=True)
        )
        return Packed(grouped_experts, *linears, clamped_swiglu, local)

    @unless_torch("int8_linear")
    def pack_int8_linear(self, weight: Int8Weight) -> Linear:
        return int8.pack_linear(weight)

    @unless_torch("int8_norm")
    def pack_int8_norm(
        self, weight: Tensor, eps: float, static: StaticInput | None
    ) -> Int8Norm | None:
        return int8.pack_norm(weight, eps, static)

    @unless_torch("int8_experts")
    def pack_int8_experts(
        self, gate_up: Int8Weight, down: Int8Weight, first: int, total: int
    ) -> Experts:
        way = self.ways.of("int8_experts")
        local = LocalExperts(range(first, first + len(down.values)), total, way != "grouped")
        return int8.pack_experts(gate_up, down, local, fuse=way == "swiglu")

    def plan_dispatch(self, x: Tensor, top_k: int, experts: int) -> Dispatch | None:
        if len(x) > most_tokens(x.shape[1], top_k, experts):
            return None
        group = self.expert_group
        return Dispatch(binding.BINDING.group_name(group), group.size(), group.rank(), experts)

    def fork(self) -> None:
        self._side, self._main = self._side or npu.Stream(), npu.current_stream()
        self._side.wait_stream(self._main)
        npu.set_stream(self._side)

    def leave(self) -> None:
        if self._main:
            npu.set_stream(self._main)

    def join(self) -> None:
        if self._main:
            self._main.wait_stream(self._side)
            self._main = None
