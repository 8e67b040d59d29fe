"""The CPU's kernels."""

import torch
from torch import Tensor

from vllm_npu_spec.devices.cpu import int8, rowwise, sampling
from vllm_npu_spec.devices.cpu.attention import CpuAttention
from vllm_npu_spec.devices.cpu.lookup import CpuLookup
from vllm_npu_spec.devices.cpu.matmul import WeightMemory, pack_panels
from vllm_npu_spec.devices.cpu.ops import as_op
from vllm_npu_spec.devices.cpu.sparse import CpuSparse
from vllm_npu_spec.ops import reference
from vllm_npu_spec.ops.kernels import Experts, Kernels, Linear
from vllm_npu_spec.ops.packed import Packed
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.sampling import DrawParams
from vllm_npu_spec.ops.span import KVCache, Span
from vllm_npu_spec.ops.sparse import SparseAttention

SERIAL_LIMIT = 1 << 20  # elements; the row kernels use one thread, and torch's use all


_write_kv = as_op(reference.write_kv, mutates=("key_pages", "value_pages"))
_experts = as_op(reference.experts)


def _suits_rowwise(*tensors: Tensor) -> bool:
    return tensors[0].numel() <= SERIAL_LIMIT and all(x.dtype == torch.float32 for x in tensors)


def _rows(x: Tensor) -> Tensor:
    return (x if x.dim() == 2 else x.reshape(-1, x.shape[-1])).contiguous()


class CpuKernels(Kernels):
    lookup = CpuLookup()
    skips_rows = True
    summarise = staticmethod(sampling.summarise_rows)
    int8_product = staticmethod(int8.product)
    pack_int8_experts = staticmethod(int8.pack_experts)

    def __init__(self) -> None:
        self._weight_memory = WeightMemory()

    def plan_attention(self, span: Span, latent: bool = False) -> PagedAttention:
        return CpuAttention(span)

    def plan_sparse(self, span: Span) -> SparseAttention:
        return CpuSparse(span)

    def write_kv(self, key: Tensor, value: Tensor, cache: KVCache, slot_mapping: Tensor) -> None:
        if _suits_rowwise(key, value):
            rowwise.write_pages(cache.key, key, slot_mapping, int(cache.is_latent))
            rowwise.write_pages(cache.value, value, slot_mapping, int(not cache.is_latent))
        else:
            _write_kv(key, value, *cache, slot_mapping)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not _suits_rowwise(x, weight):
            return super().rms_norm(x, weight, eps)
        out = x.new_empty(x.shape)
        rowwise.rms_norm(_rows(out), _rows(x), weight, eps)
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if not _suits_rowwise(x, residual, weight):
            return super().add_rms_norm(x, residual, weight, eps)
        out, total = x.new_empty(x.shape), x.new_empty(x.shape)
        rowwise.add_rms_norm(*map(_rows, (out, total, x, residual)), weight, eps)
        return out, total

    def swiglu(self, x: Tensor) -> Tensor:
        if not _suits_rowwise(x):
            return super().swiglu(x)
        out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
        rowwise.swiglu(_rows(out), _rows(x))
        return out

    def rope(
        self, positions: Tensor, query: Tensor, key: Tensor, table: Tensor, head: int, neox: bool
    ) -> tuple[Tensor, Tensor]:
        if not _suits_rowwise(query, key, table):
            return super().rope(positions, query, key, table, head, neox)
        rotated = query.new_empty(query.shape), key.new_empty(key.shape)
        for out, x in zip(rotated, (query, key), strict=True):
            rowwise.rope(out, x, positions, table, head, int(neox))
        return rotated

    def pack_linear(self, weight: Tensor) -> Linear:
        if weight.dtype not in (torch.float32, torch.bfloat16):
            return super().pack_linear(weight)
        return pack_panels(weight, self._weight_memory)

    def pack_experts(self, gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
        return Packed(_experts, gate_up, down, (), first)

    def pack_biased_experts(
        self, gate_up: Tensor, down: Tensor, biases: tuple[Tensor, Tensor], first: int, total: int
    ) -> Experts:
        return Packed(_experts, gate_up, down, biases, first)

    def cutoffs(self, logits: Tensor, settings: DrawParams, shortlist: int | None) -> Tensor:
        return sampling.find_cutoffs(logits.float(), *settings)

    def draw(
        self, logits: Tensor, settings: DrawParams, cutoffs: Tensor | None, keys: Tensor
    ) -> Tensor:
        if cutoffs is None:
            cutoffs = torch.full_like(settings.temperature, -torch.inf)
        return sampling.draw_tokens(
            logits.float().contiguous(), settings.temperature, cutoffs, keys
        )
