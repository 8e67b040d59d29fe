"""The kernel interface in Triton. Linear layers stay with cuBLAS, and routing with torch."""

from functools import partial

import torch
from torch import Tensor

from vllm_npu_spec.devices.cuda import experts, flash, int8, rowwise, sampling
from vllm_npu_spec.devices.cuda.attention import CudaAttention
from vllm_npu_spec.devices.cuda.ways import OFFERS
from vllm_npu_spec.ops.finite import finite
from vllm_npu_spec.ops.kernels import Experts
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.sampling import DrawParams
from vllm_npu_spec.ops.span import KVCache, Layout, Span
from vllm_npu_spec.ops.static import CardKernels
from vllm_npu_spec.ops.ways import TORCH, Ways, unless_torch


class CudaKernels(CardKernels):
    def __init__(self, processors: int) -> None:
        """`processors` counts the multiprocessors, which attention splits its keys to fill."""
        self.ways, self._processors = Ways.unproved(OFFERS), processors
        self._attention = partial(flash.attention, processors=processors)

    @property
    def skips_rows(self) -> bool:  # type: ignore[override]
        return self.ways.of("sampling") != TORCH

    def plan_attention(self, span: Span, latent: bool = False) -> PagedAttention:
        in_graph = "latent_attention" if latent else "attention"
        if self.ways.of("eager_attention" if span.graph_params is None else in_graph) == TORCH:
            return super().plan_attention(span)
        return CudaAttention(span, self._processors)

    @unless_torch("dense_attention")
    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self._attention(query, key, finite(value), layout, layout.lens, scale, causal=True)

    @unless_torch("dense_attention")
    def full_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        upload = partial(Tensor.to, device=query.device, non_blocking=True)
        layout = Layout.of([len(query)], lambda array: upload(torch.from_numpy(array)))
        seq_lens = torch.full_like(layout.lens, len(key))
        return self._attention(query, key, value, layout, seq_lens, scale, causal=False)

    @unless_torch("rms_norm")
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, None, weight, eps)[0]

    @unless_torch("add_rms_norm")
    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return rowwise.rms_norm(x, residual, weight, eps)

    @unless_torch("swiglu")
    def swiglu(self, x: Tensor) -> Tensor:
        return rowwise.swiglu(x)

    @unless_torch("rope")
    def rope(
        self, positions: Tensor, query: Tensor, key: Tensor, table: Tensor, head: int, neox: bool
    ) -> tuple[Tensor, Tensor]:
        return rowwise.rope(positions, query, key, table, head, neox)

    @unless_torch("write_kv")
    def write_kv(self, key: Tensor, value: Tensor, cache: KVCache, slot_mapping: Tensor) -> None:
        rowwise.write_kv(key, value, cache, slot_mapping)

    @unless_torch("experts")
    def pack_experts(self, gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
        return experts.pack_experts(gate_up, down, first, total)

    @unless_torch("int8_linear")
    def int8_product(self, x: Tensor, values: Tensor) -> Tensor:
        return int8.product(x, values)

    @unless_torch("sampling")
    def cutoffs(self, logits: Tensor, settings: DrawParams, shortlist: int | None) -> Tensor:
        return sampling.cutoffs(logits, settings, shortlist)

    @unless_torch("sampling")
    def draw(
        self, logits: Tensor, settings: DrawParams, cutoffs: Tensor | None, keys: Tensor
    ) -> Tensor:
        return sampling.draw(logits, settings, cutoffs, keys)
