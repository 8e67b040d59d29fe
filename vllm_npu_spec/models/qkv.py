"""Queries, keys and values as three tensors from one matmul, on a device that gains by it.

As slices of one tensor, each would be copied before an operator that wants it contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.models.llama import LlamaAttention
from vllm.model_executor.models.mistral import MistralAttention
from vllm.model_executor.models.qwen3 import Qwen3Attention
from vllm.model_executor.models.qwen3_moe import Qwen3MoeAttention

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices.kernels import Kernels, SplitLinear
from vllm_npu_spec.layers.packing import release

# These do nothing with the projection's output but split it.
SPLITTERS = (LlamaAttention, MistralAttention, Qwen3Attention, Qwen3MoeAttention)


class Parts(NamedTuple):
    """Stands in for the tensor that they would be slices of."""

    tensors: list[Tensor]

    def split(self, sizes: list[int], dim: int) -> list[Tensor]:
        assert sizes == [tensor.shape[dim] for tensor in self.tensors]
        return self.tensors


class SplitMethod(UnquantizedLinearMethod):
    def __init__(self, linear: SplitLinear) -> None:
        self.linear = linear

    def apply(self, layer: VllmModule, x: Tensor, bias: Tensor | None = None) -> Parts:
        return Parts(self.linear(x))


def split_projections(kernels: Kernels, models: Sequence[VllmModule]) -> None:
    """Takes the float projections without a bias, before the other weights are packed."""
    for layer in (m for model in models for m in model.modules() if type(m) in SPLITTERS):
        qkv, sizes = layer.qkv_proj, [layer.q_size, layer.kv_size, layer.kv_size]
        is_plain = type(qkv.quant_method) is UnquantizedLinearMethod and qkv.bias is None
        if is_plain and (linear := kernels.pack_split_linear(qkv.weight.data.split(sizes))):
            qkv.quant_method = SplitMethod(linear)
            release(qkv)
