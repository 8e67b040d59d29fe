"""Int8 quantization, its matmul, and the weight format."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_npu_spec.tools.sim.errors import require
from vllm_npu_spec.tools.sim.kernels.dense import normalise
from vllm_npu_spec.tools.sim.kernels.registry import FLOATS, kernel, require_floats

# The schemas type a dtype as `int`, so it arrives as its number in c10::ScalarType.
DTYPES = {1: torch.int8, 5: torch.float16, 6: torch.float32, 12: torch.qint8, 15: torch.bfloat16}
_ND, _FRACTAL_NZ = 2, 29
_TILED: set[StorageWeakRef] = set()


def _to_int8(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8).contiguous()


def int8_product(x: Tensor, weight: Tensor) -> Tensor:
    """Float64 holds the int32 accumulator exactly."""
    return x.double() @ weight.double()


@kernel("npu_dynamic_quant")
def dynamic_quant(input: Tensor, dst_type: int | None) -> tuple[Tensor, Tensor]:
    require(dst_type is None or DTYPES.get(dst_type) == torch.int8, "npu-sim models only int8")
    require_floats(input)
    require(input.dim() > 1, "the input needs at least two dimensions")
    scale = input.float().abs().amax(-1) / 127
    return _to_int8((input / scale[..., None]).nan_to_num(0)), scale


@kernel("npu_quantize")
def quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    require(DTYPES.get(dtype) == torch.qint8, "dtype must be torch.qint8, which gives int8")
    require_floats(input)
    require(-input.dim() <= axis < input.dim(), "axis is out of range")
    if not div_mode:
        require(axis >= -2, "without div_mode, axis must be at least -2")
        axis = -2 if axis == -2 else -1  # as documented: any other axis means the last
        require_floats(input, scales, *([] if zero_points is None else [zero_points]))
    require(scales.dtype in FLOATS, "scales must be floating point")
    require(scales.shape in ((1,), (input.shape[axis],)), "scales must be [1] or span the axis")
    require(zero_points is None or zero_points.shape == scales.shape, "zero_points differ in shape")
    x = input.float().movedim(axis, -1)
    x = x / scales if div_mode else x * scales
    return _to_int8((x if zero_points is None else x + zero_points).movedim(-1, axis))


def _add_and_normalise(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The norm in float32, and the sum."""
    require_floats(x1, x2, gamma)
    require(x1.shape == x2.shape, "x1 and x2 must have one shape")
    require(x1.numel(), "takes no empty tensors")
    require(gamma.dim() == 1, "gamma must have one dimension")
    total = x1.float() + x2
    return normalise(total, gamma, epsilon, torch.float32)[0], total.to(x1.dtype).contiguous()


@kernel("npu_add_rms_norm_quant")
def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, ...]:
    normed, total = _add_and_normalise(x1, x2, gamma, epsilon)
    dtypes = (x1.dtype,) * 2 if x1.dtype == torch.bfloat16 else (torch.float32, torch.int32)
    for name, vector, dtype in zip(
        ("scales1", "zero_points1"), (scales1, zero_points1), dtypes, strict=True
    ):
        fits = vector is None or (vector.dtype, vector.shape) == (dtype, gamma.shape)
        require(fits, f"{name} must be {dtype} with gamma's shape")
    rows = _to_int8(normed / scales1 + (0 if zero_points1 is None else zero_points1))
    return rows, torch.full_like(rows, 127), total


@kernel("npu_add_rms_norm_dynamic_quant")
def add_rms_norm_dynamic_quant(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, output_mask: list[bool] | None
) -> tuple[Tensor, ...]:
    require(output_mask in (None, [True, False]), "npu-sim models only the first output")
    require(x1.dim() > 1, "x1 needs at least two dimensions")
    normed, total = _add_and_normalise(x1, x2, gamma, epsilon)
    rows, scale = dynamic_quant(normed, None)
    return rows, rows.new_empty(0), total, scale, scale.new_empty(0)


@kernel("npu_quant_matmul")
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
) -> Tensor:
    require(x1.dtype == x2.dtype == torch.int8, "x1 and x2 must be int8")
    require(2 <= x1.dim() <= 6 and x2.dim() == 2, "needs x1 [..., M, K] and x2 [K, N]")
    require(x1.shape[-1] == len(x2), "x1 and x2 differ in K")
    require(x1.numel() and x2.numel(), "takes no empty tensors")
    require(max(x2.shape) <= 65535, "K and N must not exceed 65535")
    dtype = torch.int8 if output_dtype is None else DTYPES.get(output_dtype)
    require(dtype in (torch.int8, *FLOATS), "npu-sim models only int8 and floating-point output")
    scales = (torch.float32, dtype) if dtype == torch.bfloat16 else (torch.float32,)
    require(scale.dtype in scales, "scale must be float32, or bfloat16 for bfloat16 output")
    require(scale.shape in ((1,), x2.shape[1:]), "scale must be [1] or [N]")
    factor = scale.float()
    if pertoken_scale is not None:
        require(dtype != torch.int8, "pertoken_scale needs a floating-point output_dtype")
        fits = pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == (x1.shape[-2],)
        require(fits, "pertoken_scale must be float32 [M]")
        factor = factor * pertoken_scale[:, None]
    before: Tensor | int = 0
    after: Tensor | int = 0
    if bias is not None:
        require(bias.shape == x2.shape[1:], "bias must be [N]")
        if bias.dtype == torch.int32:
            before = bias
        else:
            allowed = pertoken_scale is not None or dtype in (torch.bfloat16, torch.float32)
            require(allowed, "int8 output, and float16 without pertoken_scale, need an int32 bias")
            require(bias.dtype in (dtype, torch.float32), "bias needs float32 or the output dtype")
            after = bias
    y = (int8_product(x1, x2) + before).float() * factor + after
    return _to_int8(y) if dtype == torch.int8 else y.to(dtype)


@kernel("npu_format_cast")
def format_cast(input: Tensor, acl_format: int) -> Tensor:
    """Only `get_npu_format` shows the layout, so this is a copy."""
    require(acl_format in (_ND, _FRACTAL_NZ), "npu-sim models only ND (2) and FRACTAL_NZ (29)")
    if acl_format == _FRACTAL_NZ:
        allowed = torch.npu.config.allow_internal_format  # type: ignore[attr-defined]
        require(allowed, "FRACTAL_NZ needs torch.npu.config.allow_internal_format = True")
        require(input.dim() >= 2, "FRACTAL_NZ needs a matrix")
    result = input.clone(memory_format=torch.contiguous_format)
    if acl_format == _FRACTAL_NZ:
        _TILED.add(StorageWeakRef(result.untyped_storage()))
    return result


@kernel("get_npu_format")
def get_format(input: Tensor) -> int:
    return _FRACTAL_NZ if StorageWeakRef(input.untyped_storage()) in _TILED else _ND
