"""W8A8 and W4A8 on the CPU, where widening beats `torch._int_mm` unless the chip has VNNI."""

import torch
from torch import Tensor

from vllm_npu_spec.devices.cpu.ops import as_op
from vllm_npu_spec.ops import int8
from vllm_npu_spec.ops.int8 import Int8Weight
from vllm_npu_spec.ops.kernels import Experts
from vllm_npu_spec.ops.packed import Packed


def chosen_int8_experts(
    tensors: list[Tensor], first: int, x: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    gate_up, down = Int8Weight(tensors[0], tensors[1]), Int8Weight(tensors[2], tensors[3])
    out = torch.zeros_like(x, dtype=torch.float32)
    for index in (ids - first).unique().tolist():
        if 0 <= index < len(down.values):
            tokens, choice = (ids == first + index).nonzero(as_tuple=True)
            result = int8.expert(product, gate_up.expert(index), down.expert(index), x[tokens])
            out.index_add_(0, tokens, result * weights[tokens, choice, None])
    return out.to(x.dtype)


product = as_op(int8.widened_product)
_experts = as_op(chosen_int8_experts)


def pack_experts(gate_up: Int8Weight, down: Int8Weight, first: int, total: int) -> Experts:
    tensors = [gate_up.values, gate_up.scale, down.values, down.scale]
    return Packed(_experts, tensors, first)
