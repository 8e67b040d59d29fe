"""How sparse attention keeps its cache in 8 bits. The scales are found as a token is stored.

A token's latent is one row of bytes: its int8 values, its rotary key unrounded, and a float32 scale
for each tile. An indexer's key has one float16 scale.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_npu_spec.ops.finite import finite

TILE = 128
Quantize = Callable[[Tensor], tuple[Tensor, Tensor]]  # as `Kernels.quantize`


def packed_width(latent: int, rotary: int, dtype: torch.dtype) -> int:
    return latent + rotary * dtype.itemsize + latent // TILE * 4


def pack(latent: Tensor, rope: Tensor, quantize: Quantize) -> Tensor:
    """[..., latent] and [..., rotary] as [..., packed width] int8."""
    values, scales = quantize(finite(latent).unflatten(-1, (-1, TILE)))
    parts = values.flatten(-2), finite(rope).contiguous(), scales.contiguous()
    return torch.cat([part.view(torch.int8) for part in parts], -1)


def unpack(packed: Tensor, latent: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The latent and the rotary key, in float32."""
    values, rope, scales = packed.tensor_split([latent, packed.shape[-1] - latent // TILE * 4], -1)
    tiles = values.unflatten(-1, (-1, TILE)) * scales.contiguous().view(torch.float32)[..., None]
    return tiles.flatten(-2), rope.contiguous().view(dtype).float()


def hadamard(width: int) -> Tensor:
    """A rotation that spreads a vector's largest values over all, so that fewer round to 0."""
    matrix, seed = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while width % (2 * len(matrix)) == 0:
        matrix = torch.kron(matrix, seed)
    return torch.kron(torch.eye(width // len(matrix)), matrix * len(matrix) ** -0.5)


def head_weights(weights: Tensor, query_scales: Tensor) -> Tensor:
    """[T, H] float16. One factor for a whole token changes no order, and keeps them in range."""
    both = weights * query_scales
    return (both / both.abs().amax(-1, keepdim=True).clamp(min=1e-30)).half()
