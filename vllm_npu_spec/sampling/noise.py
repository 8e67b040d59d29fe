"""Randomness as a pure function of (seed, position), so that drafts cannot change a text.

An integer hash in plain int64 operators: inside a graph, Ascend has no uint64, no float64 and no
generator for each request.
"""

import torch
from torch import Tensor

MASK = 0xFFFF_FFFF


def mix(x: Tensor) -> Tensor:
    """Scramble 32 bits. Both multipliers are below 2**31, so no product overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0_AAAD) & MASK
    x = ((x ^ (x >> 15)) * 0x735A_2D97) & MASK
    return x ^ (x >> 15)


def keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """32 bits for each draw, from all 64 of its seed."""
    return mix(mix(mix(positions) ^ (seeds & MASK)) ^ ((seeds >> 32) & MASK))


def uniform(bits: Tensor) -> Tensor:
    """Float32 in (0, 1)."""
    return ((mix(bits).float() + 0.5) / 2**32).clamp(max=1 - 2**-24)


def gumbel(bits: Tensor) -> Tensor:
    """The large values come from near 0, where float32 is finest, so rare tokens stay rare."""
    return -torch.log(-torch.log1p(-uniform(bits)))
