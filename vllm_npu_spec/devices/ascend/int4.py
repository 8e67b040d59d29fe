"""What Ascend's grouped matmuls need beside the packed weights of W4A8.

The cube unit has no product of int8 and int4. CANN splits each activation into its high four bits
and its low four bits less 8, and a bias for each output puts that 8 back.
"""

import torch
from torch import Tensor

from vllm_npu_spec.log import logger
from vllm_npu_spec.ops.int8 import Int8Weight
from vllm_npu_spec.ops.static import unpack_in_float16

ALIGNMENT = 64  # of the inputs, and of the outputs in the NZ layout
MAX_INPUTS = 18_432
CHUNK = 1 << 25  # bytes unpacked at a time while loading


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    return values.flatten(0, -2).split(max(1, CHUNK // values.shape[-1]))


def widen_if_unfit(weight: Int8Weight) -> Int8Weight:
    """The same numbers in int8, for a shape that the 4-bit operators do not take."""
    outputs, inputs = weight.scale.shape[-1], weight.values.shape[-1]
    if not weight.packed or not (outputs % ALIGNMENT or inputs % ALIGNMENT or inputs > MAX_INPUTS):
        return weight
    logger.warning_once(
        "4-bit weights with %d inputs and %d outputs on this rank stay in 8 bits, at twice the "
        "memory: Ascend's W4A8 matmul takes multiples of %d, and at most %d inputs. Another "
        "--tensor-parallel-size or --enable-expert-parallel may give such a shape.",
        *(inputs, outputs, ALIGNMENT, MAX_INPUTS),
    )
    values = torch.cat(
        [unpack_in_float16(chunk).to(torch.int8) for chunk in _chunks(weight.values)]
    )
    return Int8Weight(values.view(*weight.scale.shape, inputs), weight.scale)


def correction(weight: Int8Weight) -> Tensor:
    """[..., out] float32. ModelSlim's `scale_bias` would serve only some parallel sizes."""
    sums = [
        unpack_in_float16(chunk).sum(-1, dtype=torch.float32) for chunk in _chunks(weight.values)
    ]
    return 8 * torch.cat(sums).view(weight.scale.shape) * weight.scale


def scale_bits(scale: Tensor) -> Tensor:
    """Each float32 in the low half of an int64."""
    return torch.stack([scale, torch.zeros_like(scale)], -1).view(torch.int64)[..., 0]
