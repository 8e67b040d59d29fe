"""The kernel interface in Triton. Linear layers stay with cuBLAS, and routing with torch."""

from functools import partial

import torch
from torch import Tensor

from vllm_npu_spec.devices.cuda import experts, flash, int8, rowwise, sampling
from vllm_npu_spec.devices.cuda.attention import CudaAttention
from vllm_npu_spec.ops.finite import finite
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.span import Layout, Span


class CudaKernels(Kernels):
    write_kv = staticmethod(rowwise.write_kv)
    add_rms_norm = staticmethod(rowwise.rms_norm)
    swiglu = staticmethod(rowwise.swiglu)
    rope = staticmethod(rowwise.rope)
    pack_experts = staticmethod(experts.pack_experts)
    int8_product = staticmethod(int8.product)
    cutoffs = staticmethod(sampling.cutoffs)
    draw = staticmethod(sampling.draw)
    skips_rows = True

    def __init__(self, processors: int) -> None:
        """`processors` counts the multiprocessors, which attention splits its keys to fill."""
        self._processors = processors
        self._attention = partial(flash.attention, processors=processors)

    def plan_attention(self, span: Span) -> PagedAttention:
        return CudaAttention(span, self._processors)

    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
    ) -> tuple[Tensor, Tensor]:
        return self._attention(query, key, finite(value), layout, layout.lens, scale, causal=True)

    def full_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        upload = partial(Tensor.to, device=query.device, non_blocking=True)
        layout = Layout.of([len(query)], lambda array: upload(torch.from_numpy(array)))
        seq_lens = torch.full_like(layout.lens, len(key))
        return self._attention(query, key, value, layout, seq_lens, scale, causal=False)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, None, weight, eps)[0]
