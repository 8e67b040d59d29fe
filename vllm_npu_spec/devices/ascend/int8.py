"""W8A8 and W4A8 on Ascend's quantized matmuls, with the weights in the NZ layout."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend import int4
from vllm_npu_spec.devices.ascend.dispatch import Dispatch
from vllm_npu_spec.devices.ascend.experts import LocalExperts, grouped_experts
from vllm_npu_spec.devices.ascend.limits import MAX_FUSED_GATE_UP
from vllm_npu_spec.ops.int8 import Int8Weight, Quantized, StaticInput
from vllm_npu_spec.ops.kernels import Experts, Int8Norm, Linear
from vllm_npu_spec.ops.packed import Packed

FRACTAL_NZ = 29


def to_nz(values: Tensor) -> Tensor:
    """[..., out, in] becomes [..., in, out], tiled as the cube unit reads it."""
    return cast_to_nz(values.mT.contiguous())


def cast_to_nz(values: Tensor) -> Tensor:
    torch.npu.config.allow_internal_format = True  # type: ignore[attr-defined]
    return torch_npu.npu_format_cast(values, FRACTAL_NZ)


def is_nz(weight: Tensor) -> bool:
    return weight.dtype == torch.int8 and torch_npu.get_npu_format(weight) == FRACTAL_NZ


def quantize_by_token(x: Tensor) -> Quantized:
    rows, steps = torch_npu.npu_dynamic_quant(x)
    return Quantized(rows, steps, x.dtype)


def pack_linear(weight: Int8Weight) -> Linear:
    weight = int4.widen_if_unfit(weight)
    if weight.packed:  # Only the grouped matmul takes int8 by int4, so all rows make one group.
        return Packed(_int4_linear, Grouped.of(Int8Weight(weight.values[None], weight.scale[None])))
    return Packed(_linear, to_nz(weight.values), weight.scale, weight.static)


def _linear(
    values: Tensor,
    scale: Tensor,
    static: StaticInput | None,
    x: Tensor | Quantized,
    bias: Tensor | None,
) -> Tensor:
    if isinstance(x, Tensor) and static:
        # Division takes a float32 scale; multiplication would round it to x's dtype.
        rows = torch_npu.npu_quantize(x, static.scale, static.offset, torch.qint8, -1, True)
        x = Quantized(rows, None, x.dtype)
    elif isinstance(x, Tensor):
        x = quantize_by_token(x)
    more = {"bias": static.bias} if static else {"pertoken_scale": x.steps}
    out = torch_npu.npu_quant_matmul(x.values, values, scale, output_dtype=x.dtype, **more)
    return out if bias is None else out + bias


def _int4_linear(grouped: "Grouped", x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
    rows = x if isinstance(x, Quantized) else quantize_by_token(x)
    out = grouped.multiply(rows, rows.values.new_full([1], len(rows.values), dtype=torch.int64))
    return out if bias is None else out + bias


def pack_norm(weight: Tensor, eps: float, static: StaticInput | None) -> Int8Norm | None:
    if static is None:
        return Packed(_norm_by_token, weight, eps)
    scale, offset = (x.repeat(len(weight)) for x in (static.scale, static.offset))
    if weight.dtype == torch.bfloat16:  # Then the operator takes both in bfloat16.
        scale, offset = scale.bfloat16(), offset.bfloat16()
        if not ((scale.float() == static.scale) & (offset.int() == static.offset)).all():
            return None
    return Packed(_calibrated_norm, weight, eps, scale, offset)


def _norm_by_token(
    weight: Tensor, eps: float, x: Tensor, residual: Tensor
) -> tuple[Quantized, Tensor]:
    rows, _, total, steps, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
        x, residual, weight, epsilon=eps, output_mask=[True, False]
    )
    return Quantized(rows, steps, x.dtype), total


def _calibrated_norm(
    weight: Tensor, eps: float, scale: Tensor, offset: Tensor, x: Tensor, residual: Tensor
) -> tuple[Quantized, Tensor]:
    rows, _, total = torch_npu.npu_add_rms_norm_quant(
        x, residual, weight, scale, offset, epsilon=eps
    )
    return Quantized(rows, None, x.dtype), total


class Grouped(NamedTuple):
    """The weights of several experts, in 8 or 4 bits."""

    values: Tensor  # int8, in the NZ layout
    scale: Tensor
    bfloat16_scale: Tensor  # for an output of that dtype
    correction: Tensor | None  # of 4-bit weights

    @classmethod
    def of(cls, weight: Int8Weight) -> "Grouped":
        values = to_nz(weight.values.view(torch.int8))
        if not weight.packed:
            return cls(values, weight.scale, weight.scale.bfloat16(), None)
        scale = int4.scale_bits(weight.scale)[:, None]  # All inputs are in one group of scales.
        return cls(values, scale, scale, int4.correction(weight))

    def quantize_and_multiply(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.multiply(quantize_by_token(x), counts)

    def multiply(self, x: Quantized, counts: Tensor) -> Tensor:
        is_int4 = self.correction is not None
        return torch_npu.npu_grouped_matmul(
            [x.values],
            # Torch has no int4, so the operator reads an int32 as eight of them.
            [self.values.view(torch.int32) if is_int4 else self.values],
            bias=[self.correction] if is_int4 else None,
            scale=[self.bfloat16_scale if x.dtype == torch.bfloat16 else self.scale],
            per_token_scale=[x.steps],
            group_list=counts,
            split_item=2,
            group_type=0,
            # A lone count is documented only as a running sum, which is the same number.
            group_list_type=int(len(counts) > 1),
            output_dtype=x.dtype,
        )[0]

    def gated(self, x: Quantized, counts: Tensor) -> Quantized:
        """With SwiGLU. The operator's first version wants running sums, which routing lacks."""
        rows, steps = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            x.values, [self.values], [self.scale], x.steps, counts, group_list_type=1
        )
        return Quantized(rows, steps, x.dtype)


def pack_experts(gate_up: Int8Weight, down: Int8Weight, local: LocalExperts, fuse: bool) -> Experts:
    first, second = (Grouped.of(int4.widen_if_unfit(weight)) for weight in (gate_up, down))
    # The matmul with SwiGLU takes 4-bit weights for four times their size, and goes out of bounds.
    if fuse and first.correction is None and gate_up.scale.shape[1] <= MAX_FUSED_GATE_UP:
        return Packed(_fused_experts, first, second, local)
    linears = (Packed(Grouped.quantize_and_multiply, weight) for weight in (first, second))
    return Packed(grouped_experts, *linears, torch_npu.npu_swiglu, local)


def _fused_experts(
    gate_up: Grouped,
    down: Grouped,
    local: LocalExperts,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    dispatch: Dispatch | None = None,
) -> Tensor:
    travel = dispatch or local
    rows, places, counts, steps = travel.sort(x, ids, quantize=True)
    rows = down.multiply(gate_up.gated(Quantized(rows, steps, x.dtype), counts), counts)
    return travel.combine(rows, places, weights)
