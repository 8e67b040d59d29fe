"""Randomness as a pure function of (seed, position), so that drafts cannot change a text.

An integer hash in plain int64 operators: inside a graph, Ascend has no uint64, no float64 and no
generator for each request, and it runs a shift off its AI Cores. Fused kernels repeat this hash.
"""

import hashlib
import struct

import torch
from torch import Tensor

MASK = 0xFFFF_FFFF
MULTIPLIERS = 0x21F0_AAAD, 0x735A_2D97  # Both are below 2**31, so no product overflows.
STRIDE = 0x9E37_79B9  # between the numbers of one key: 2**32 over the golden ratio


def seed_words(seed: int) -> tuple[int, ...]:
    """Two well-mixed 32-bit words, from all 64 bits of a seed. On the host."""
    digest = hashlib.blake2b((seed % 2**64).to_bytes(8, "little"), digest_size=8).digest()
    return struct.unpack("<2I", digest)


def mix(x: Tensor) -> Tensor:
    """Scramble 32 bits."""
    x = ((x ^ (x // 2**16)) * MULTIPLIERS[0]) & MASK
    x = ((x ^ (x // 2**15)) * MULTIPLIERS[1]) & MASK
    return x ^ (x // 2**15)


def keys(words: Tensor, positions: Tensor) -> Tensor:
    """32 bits for each draw, from its `seed_words` [N, 2] and its position [N]."""
    return mix(positions ^ words[:, 0]) ^ words[:, 1]


def uniform(keys: Tensor, index: Tensor | int) -> Tensor:
    """Float32 in (0, 1): the numbers at `index`, [N, n] or [n], in the sequence of each key [N]."""
    bits = mix((keys[:, None] + index * STRIDE) & MASK)
    return ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)


def gumbel(keys: Tensor, index: Tensor) -> Tensor:
    """Large noise comes from uniforms near 0, where float32 is finest, so its tail is right."""
    return -torch.log(-torch.log1p(-uniform(keys, index)))
