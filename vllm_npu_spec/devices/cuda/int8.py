"""The int8 matmul of cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.int8 import unpack, widened_product


def product(x: Tensor, values: Tensor) -> Tensor:
    """`torch._int_mm` needs more than 16 rows, and widths that are multiples of 8."""
    values = unpack(values)
    if any(width % 8 for width in values.shape):
        return widened_product(x, values)
    return torch._int_mm(F.pad(x, (0, 0, 0, -len(x) % 32)).contiguous(), values.T)[: len(x)]
