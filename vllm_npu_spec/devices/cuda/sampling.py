"""Top-k and top-p without a sort: search each row for its threshold, two bits at a time.

vLLM's Triton kernel does not suit a graph here. It swaps a global buffer for a larger one when
the batch grows, which would leave an earlier graph with a freed address.
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm_npu_spec.devices.cuda.tiles import dense_last

TILE = 8192


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float32 does."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)  # -0 ties with 0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _tile(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    at = first + tl.arange(0, TILE)
    return tl.load(row + at, at < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _threshold(
    row: tl.tensor, need: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The highest rank with `need` at or above it: so many tokens, or with `peak` so much mass."""
    found = tl.full([], -(1 << 31), tl.int64)
    step = tl.full([], 1 << 30, tl.int64)
    for _ in range(16):
        low, middle, high = found + step, found + 2 * step, found + 3 * step
        a = tl.zeros([TILE], tl.float32)
        b, c = a, a
        for first in range(0, VOCAB, TILE):
            x = _tile(row, first, VOCAB, TILE)
            rank, weight = _rank(x), 1.0 if peak is None else tl.exp(x - peak)
            a += tl.where(rank >= low.to(tl.int32), weight, 0.0)
            b += tl.where(rank >= middle.to(tl.int32), weight, 0.0)
            c += tl.where(rank >= high.to(tl.int32), weight, 0.0)
        found = tl.where(tl.sum(a) >= need, low, found)
        found = tl.where(tl.sum(b) >= need, middle, found)
        found = tl.where(tl.sum(c) >= need, high, found)
        step = step >> 2
    return found.to(tl.int32)


@triton.jit
def _top_k_top_p(
    logits: tl.tensor, stride: tl.tensor, ks: tl.tensor, ps: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, k, p = logits + index * stride, tl.load(ks + index), tl.load(ps + index)
    if (k >= VOCAB) & (p >= 1):
        return
    peak = tl.full([], -float("inf"), tl.float32)
    for first in range(0, VOCAB, TILE):
        peak = tl.maximum(peak, tl.max(_tile(row, first, VOCAB, TILE)))
    floor = tl.full([], -(1 << 31), tl.int32)
    if k < VOCAB:
        floor = _threshold(row, k.to(tl.float32), None, VOCAB, TILE)
    if p < 1:
        mass = tl.zeros([TILE], tl.float32)
        for first in range(0, VOCAB, TILE):
            x = _tile(row, first, VOCAB, TILE)
            mass += tl.where(_rank(x) >= floor, tl.exp(x - peak), 0.0)
        floor = tl.maximum(floor, _threshold(row, p * tl.sum(mass), peak, VOCAB, TILE))
    floor = tl.minimum(floor, _rank(peak))  # The best token always stays.
    for first in range(0, VOCAB, TILE):
        at, dropped = first + tl.arange(0, TILE), _rank(_tile(row, first, VOCAB, TILE)) < floor
        tl.store(row + at, -float("inf"), dropped & (at < VOCAB))


def top_k_top_p(logits: Tensor, k: Tensor, p: Tensor) -> Tensor:
    """Tokens that tie with the last one kept are kept too."""
    logits, (rows, vocab) = dense_last(logits), logits.shape
    tile = min(TILE, triton.next_power_of_2(vocab))
    _top_k_top_p[(rows,)](
        logits, logits.stride(0), k.contiguous(), p.contiguous(), vocab, tile, num_warps=16
    )
    return logits
