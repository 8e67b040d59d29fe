"""W8A8 and W4A8 in plain torch: the function that every device computes. It can be captured."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]  # int8 [T, in], a weight's values -> sums [T, out]
CHUNK = 1 << 18  # weights widened at a time: few enough to stay in the cache


class StaticInput(NamedTuple):
    """Activations become round(x / scale + offset), with values fixed by calibration."""

    scale: Tensor  # [1] float32
    offset: Tensor  # [1] int32
    bias: Tensor  # [out] int32: added to the integer sums, to cancel the offset


class Int8Weight(NamedTuple):
    """A weight for int8 activations. The tensors of experts have one more dimension in front."""

    values: Tensor  # [out, in] int8; or [out / 2, in] uint8, 4 bits each, even outputs in the low
    scale: Tensor  # [out] float32: turns a sum into a float, so it includes a static input's scale
    static: StaticInput | None = None  # None gives each token its own symmetric scale

    @property
    def packed(self) -> bool:
        return self.values.dtype == torch.uint8

    def expert(self, index: int) -> "Int8Weight":
        return Int8Weight(self.values[index], self.scale[index])


@dataclass(frozen=True)
class Quantized:
    """The input of a linear layer, from a norm that has quantized it already."""

    values: Tensor  # [T, in] int8
    steps: Tensor | None  # [T] float32, unless the input is static
    dtype: torch.dtype  # of the layer's output
    ndim = 2  # vLLM's linear layers ask.


def unpack(values: Tensor) -> Tensor:
    """A weight's values as [..., out, in] int8."""
    if values.dtype == torch.int8:
        return values
    signed = values.view(torch.int8)
    return torch.stack([signed << 4, signed], -2).flatten(-3, -2) >> 4


def widened_product(x: Tensor, values: Tensor) -> Tensor:
    """Float32 is exact while the sums stay below 2 ** 24."""
    columns, chunks = x.float().T, values.split(max(1, CHUNK // values.shape[1]))
    return torch.cat([unpack(chunk).float() @ columns for chunk in chunks]).T.contiguous()


def to_int8(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    step = x.abs().amax(-1).float().clamp(min=1e-30) / 127
    return to_int8(x / step[..., None]), step


def linear(
    product: Product, weight: Int8Weight, x: Tensor | Quantized, bias: Tensor | None = None
) -> Tensor:
    static = weight.static
    if isinstance(x, Tensor) and static:
        x = Quantized(to_int8(x.float() / static.scale + static.offset), None, x.dtype)
    elif isinstance(x, Tensor):
        x = Quantized(*quantize(x), x.dtype)
    sums = product(x.values, weight.values)
    out = (sums + static.bias if static else sums) * weight.scale
    if x.steps is not None:
        out = out * x.steps[:, None]
    return (out if bias is None else out + bias).to(x.dtype)


def expert(product: Product, gate_up: Int8Weight, down: Int8Weight, x: Tensor) -> Tensor:
    gate, up = linear(product, gate_up, x).chunk(2, -1)
    return linear(product, down, F.silu(gate) * up)


def experts(
    product: Product,
    gate_up: Int8Weight,
    down: Int8Weight,
    first: int,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
) -> Tensor:
    """Static shapes, at the price of running every local expert on every token."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for index in range(len(down.values)):
        share = (weights * (ids == first + index)).sum(-1, keepdim=True)
        result = expert(product, gate_up.expert(index), down.expert(index), x)
        out = out + torch.where(share != 0, result * share, 0)  # An unchosen one may overflow.
    return out.to(x.dtype)
