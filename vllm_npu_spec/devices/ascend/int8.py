"""W8A8 on Ascend's quantized matmuls, with the weights in the NZ layout."""

import torch
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend.experts import GroupedLinear, fused_experts
from vllm_npu_spec.devices.int8 import Int8Weight
from vllm_npu_spec.devices.kernels import Experts, Linear

FRACTAL_NZ = 29


def to_nz(values: Tensor) -> Tensor:
    """[..., out, in] becomes [..., in, out], tiled as the cube unit reads it."""
    torch.npu.config.allow_internal_format = True  # type: ignore[attr-defined]
    return torch_npu.npu_format_cast(values.mT.contiguous(), FRACTAL_NZ)


def pack_linear(weight: Int8Weight) -> Linear:
    values, scale, static = to_nz(weight.values), weight.scale, weight.static

    def run(x: Tensor, bias: Tensor | None) -> Tensor:
        if static:
            # Division takes a float32 scale; multiplication would round it to x's dtype.
            rows = torch_npu.npu_quantize(x, static.scale, static.offset, torch.qint8, -1, True)
            more = {"bias": static.bias}
        else:
            rows, steps = torch_npu.npu_dynamic_quant(x)
            more = {"pertoken_scale": steps}
        out = torch_npu.npu_quant_matmul(rows, values, scale, output_dtype=x.dtype, **more)
        return out if bias is None else out + bias

    return run


def grouped_linear(weight: Int8Weight) -> GroupedLinear:
    values = to_nz(weight.values)
    scale, bfloat16_scale = weight.scale, weight.scale.bfloat16()

    def run(x: Tensor, counts: Tensor) -> Tensor:
        rows, steps = torch_npu.npu_dynamic_quant(x)
        return torch_npu.npu_grouped_matmul(
            [rows],
            [values],
            scale=[bfloat16_scale if x.dtype == torch.bfloat16 else scale],
            per_token_scale=[steps],
            group_list=counts,
            split_item=2,
            group_type=0,
            group_list_type=1,
            output_dtype=x.dtype,
        )[0]

    return run


def pack_experts(gate_up: Int8Weight, down: Int8Weight, first: int, total: int) -> Experts:
    local = range(first, first + len(down.values))
    return fused_experts(grouped_linear(gate_up), grouped_linear(down), local, total)
