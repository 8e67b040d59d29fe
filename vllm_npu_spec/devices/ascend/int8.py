"""W8A8 and W4A8 on Ascend's quantized matmuls, with the weights in the NZ layout."""

import torch
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend import int4
from vllm_npu_spec.devices.ascend.experts import LocalExperts, grouped_experts
from vllm_npu_spec.devices.ascend.limits import MAX_FUSED_GATE_UP
from vllm_npu_spec.ops.int8 import Int8Weight, Quantized, StaticInput
from vllm_npu_spec.ops.kernels import Experts, Int8Norm, Linear

FRACTAL_NZ = 29


def to_nz(values: Tensor) -> Tensor:
    """[..., out, in] becomes [..., in, out], tiled as the cube unit reads it."""
    torch.npu.config.allow_internal_format = True  # type: ignore[attr-defined]
    return torch_npu.npu_format_cast(values.mT.contiguous(), FRACTAL_NZ)


def quantize_by_token(x: Tensor) -> Quantized:
    rows, steps = torch_npu.npu_dynamic_quant(x)
    return Quantized(rows, steps, x.dtype)


def pack_linear(weight: Int8Weight) -> Linear:
    weight = int4.widen_if_unfit(weight)
    if weight.packed:
        return pack_int4_linear(weight)
    values, scale, static = to_nz(weight.values), weight.scale, weight.static

    def quantize(x: Tensor) -> Quantized:
        if static is None:
            return quantize_by_token(x)
        # Division takes a float32 scale; multiplication would round it to x's dtype.
        rows = torch_npu.npu_quantize(x, static.scale, static.offset, torch.qint8, -1, True)
        return Quantized(rows, None, x.dtype)

    def run(x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        rows = x if isinstance(x, Quantized) else quantize(x)
        more = {"bias": static.bias} if static else {"pertoken_scale": rows.steps}
        out = torch_npu.npu_quant_matmul(
            rows.values, values, scale, output_dtype=rows.dtype, **more
        )
        return out if bias is None else out + bias

    return run


def pack_int4_linear(weight: Int8Weight) -> Linear:
    """Only the grouped matmul takes int8 by int4, so all rows make one group."""
    grouped = GroupedInt4(Int8Weight(weight.values[None], weight.scale[None]))

    def run(x: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        rows = x if isinstance(x, Quantized) else quantize_by_token(x)
        out = grouped.multiply(rows, rows.values.new_full([1], len(rows.values), dtype=torch.int64))
        return out if bias is None else out + bias

    return run


def pack_norm(weight: Tensor, eps: float, static: StaticInput | None) -> Int8Norm | None:
    def by_token(x: Tensor, residual: Tensor) -> tuple[Quantized, Tensor]:
        rows, _, total, steps, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, weight, epsilon=eps, output_mask=[True, False]
        )
        return Quantized(rows, steps, x.dtype), total

    if static is None:
        return by_token
    scale, offset = (x.repeat(len(weight)) for x in (static.scale, static.offset))
    if weight.dtype == torch.bfloat16:  # Then the operator takes both in bfloat16.
        scale, offset = scale.bfloat16(), offset.bfloat16()
        if not ((scale.float() == static.scale) & (offset.int() == static.offset)).all():
            return None

    def calibrated(x: Tensor, residual: Tensor) -> tuple[Quantized, Tensor]:
        rows, _, total = torch_npu.npu_add_rms_norm_quant(
            x, residual, weight, scale, offset, epsilon=eps
        )
        return Quantized(rows, None, x.dtype), total

    return calibrated


class GroupedInt8:
    def __init__(self, weight: Int8Weight) -> None:
        self.values, self.scale = to_nz(weight.values), weight.scale
        self._bfloat16_scale = weight.scale.bfloat16()
        self.correction: list[Tensor] | None = None

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.multiply(quantize_by_token(x), counts)

    def scale_for(self, dtype: torch.dtype) -> Tensor:
        return self._bfloat16_scale if dtype == torch.bfloat16 else self.scale

    def multiply(self, x: Quantized, counts: Tensor) -> Tensor:
        return torch_npu.npu_grouped_matmul(
            [x.values],
            [self.values],
            bias=self.correction,
            scale=[self.scale_for(x.dtype)],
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


class GroupedInt4(GroupedInt8):
    def __init__(self, weight: Int8Weight) -> None:
        # Torch has no int4, so the operators read an int32 as eight of them.
        self.values = to_nz(weight.values.view(torch.int8)).view(torch.int32)
        self.scale, self.correction = int4.scale_bits(weight.scale), [int4.correction(weight)]

    def scale_for(self, dtype: torch.dtype) -> Tensor:
        """[E, 1, out]: all inputs are in one group of scales."""
        return self.scale[:, None]


def pack_experts(gate_up: Int8Weight, down: Int8Weight, local: LocalExperts) -> Experts:
    first, second = (
        (GroupedInt4 if weight.packed else GroupedInt8)(weight)
        for weight in map(int4.widen_if_unfit, (gate_up, down))
    )
    # The matmul with SwiGLU takes 4-bit weights for four times their size, and goes out of bounds.
    can_fuse = not isinstance(first, GroupedInt4) and gate_up.scale.shape[1] <= MAX_FUSED_GATE_UP
    if not (local.fused and can_fuse):
        return grouped_experts(first, second, local)

    def run(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        rows, places, counts, steps = local.sort(x, ids, quantize=True)
        rows = second.multiply(first.gated(Quantized(rows, steps, x.dtype), counts), counts)
        return local.combine(rows, places, weights)

    return run
