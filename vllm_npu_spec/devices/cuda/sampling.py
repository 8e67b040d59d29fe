"""Cut-offs without a sort, by searching each row two bits at a time, and the draw as one kernel.

vLLM's top-p kernel does not suit a graph here. It swaps a global buffer for a larger one when
the batch grows, which would leave an earlier graph with a freed address.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_npu_spec.devices.cuda.tiles import dense_last
from vllm_npu_spec.ops import noise, sampling
from vllm_npu_spec.ops.sampling import DrawParams

TILE = 8192
BUCKET, STRIDE, MASK = map(tl.constexpr, (sampling.BUCKET, noise.STRIDE, noise.MASK))
FIRST, SECOND = map(tl.constexpr, noise.MULTIPLIERS)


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
    row: tl.tensor, need: tl.tensor, peak: tl.tensor, divisor: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest logit with `need` at or above it: so many tokens, or with `peak` so much mass."""
    found = tl.full([], -(1 << 31), tl.int64)
    step = tl.full([], 1 << 30, tl.int64)
    for _ in range(16):
        low, middle, high = found + step, found + 2 * step, found + 3 * step
        a = tl.zeros([TILE], tl.float32)
        b, c = a, a
        for first in range(0, VOCAB, TILE):
            x = _tile(row, first, VOCAB, TILE)
            rank, weight = _rank(x), 1.0 if peak is None else tl.exp((x - peak) / divisor)
            a += tl.where(rank >= low.to(tl.int32), weight, 0.0)
            b += tl.where(rank >= middle.to(tl.int32), weight, 0.0)
            c += tl.where(rank >= high.to(tl.int32), weight, 0.0)
        found = tl.where(tl.sum(a) >= need, low, found)
        found = tl.where(tl.sum(b) >= need, middle, found)
        found = tl.where(tl.sum(c) >= need, high, found)
        step = step >> 2
    # Only a sum that rounds below `need` finds nothing. The order of floats is its own inverse.
    rank = found.to(tl.int32)
    logit = (rank ^ ((rank >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    return tl.where(logit == logit, logit, -float("inf"))


@triton.jit
def _cutoffs(
    out: tl.tensor, logits: tl.tensor, stride: tl.tensor,
    temperatures: tl.tensor, min_ps: tl.tensor, ks: tl.tensor, ps: tl.tensor, step: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * stride, index * step
    min_p, k, p = tl.load(min_ps + own), tl.load(ks + own), tl.load(ps + own)
    cutoff = tl.full([], -float("inf"), tl.float32)
    if (min_p > 0) | (k < VOCAB) | (p < 1):
        divisor = tl.load(temperatures + own)
        divisor = tl.where(divisor == 0, 1.0, divisor)
        peak = tl.full([], -float("inf"), tl.float32)
        for first in range(0, VOCAB, TILE):
            peak = tl.maximum(peak, tl.max(_tile(row, first, VOCAB, TILE)))
        if min_p > 0:
            cutoff = peak + divisor * tl.log(min_p)
        if k < VOCAB:
            cutoff = tl.maximum(cutoff, _threshold(row, k, None, divisor, VOCAB, TILE))
        if p < 1:
            mass = tl.zeros([TILE], tl.float32)
            for first in range(0, VOCAB, TILE):
                x = _tile(row, first, VOCAB, TILE)
                mass += tl.where(x >= cutoff, tl.exp((x - peak) / divisor), 0.0)
            cutoff = tl.maximum(
                cutoff, _threshold(row, p * tl.sum(mass), peak, divisor, VOCAB, TILE)
            )
        cutoff = tl.where(cutoff < peak, cutoff, peak)  # The best token always stays.
    tl.store(out + index, cutoff)


@triton.jit
def _gumbel(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    x = (key + index.to(tl.int64) * STRIDE) & MASK
    x = ((x ^ (x >> 16)) * FIRST) & MASK
    x = ((x ^ (x >> 15)) * SECOND) & MASK
    u = tl.minimum(((x ^ (x >> 15)).to(tl.float32) + 0.5) / 4294967296.0, 0.99999994)
    # -log(1 - u), by its series where 1 - u would round away the small u that rare tokens need.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 0.04, series, -tl.log(1 - u)))


@triton.jit
def _draw(
    out: tl.tensor, logits: tl.tensor, stride: tl.tensor, temperatures: tl.tensor, step: tl.tensor,
    cutoffs: tl.tensor, keys: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Reads a row once: each bucket's mass is taken from that bucket's own peak."""
    index = tl.program_id(0).to(tl.int64)
    row, key = logits + index * stride, tl.load(keys + index)
    temperature = tl.load(temperatures + index * step)
    divisor = tl.where(temperature == 0, 1.0, temperature)
    cutoff = -float("inf") if cutoffs is None else tl.load(cutoffs + index)
    record, best = tl.full([], -float("inf"), tl.float32), tl.zeros([], tl.int32)
    for first in range(0, VOCAB, TILE):
        x = _tile(row, first, VOCAB, TILE)
        x = tl.reshape(tl.where(x >= cutoff, x / divisor, -float("inf")), [TILE // BUCKET, BUCKET])
        peaks = tl.max(x, 1)
        mass = tl.sum(tl.exp(x - tl.maximum(peaks, -3e38)[:, None]), 1)
        drawn = tl.log(mass) + _gumbel(key, tl.arange(0, TILE // BUCKET) + first // BUCKET + BUCKET)
        merit, bucket = tl.max(peaks + tl.where(temperature == 0, 0.0, drawn), 0, True)
        best = tl.where(merit > record, first + bucket * BUCKET, best)
        record = tl.where(merit > record, merit, record)
    x = _tile(row, best, VOCAB, BUCKET)
    x = tl.where(x >= cutoff, x / divisor, -float("inf"))
    x += tl.where(temperature == 0, 0.0, _gumbel(key, tl.arange(0, BUCKET)))
    tl.store(out + index, tl.minimum(best + tl.argmax(x, 0), VOCAB - 1).to(tl.int64))


def _sizes(vocab: int) -> dict[str, int]:
    tile = min(TILE, triton.next_power_of_2(max(vocab, sampling.BUCKET)))
    return {"VOCAB": vocab, "TILE": tile, "num_warps": 16}


def cutoffs(logits: Tensor, settings: DrawParams, shortlist: int | None) -> Tensor:
    logits, (rows, vocab) = dense_last(logits), logits.shape
    out, (step,) = logits.new_empty(rows, dtype=torch.float32), {x.stride(0) for x in settings}
    _cutoffs[(rows,)](out, logits, logits.stride(0), *settings, step, **_sizes(vocab))
    return out


def draw(logits: Tensor, settings: DrawParams, cutoffs: Tensor | None, keys: Tensor) -> Tensor:
    logits, (rows, vocab), heat = dense_last(logits), logits.shape, settings.temperature
    out, keys = keys.new_empty(rows), keys.contiguous()
    _draw[(rows,)](
        out, logits, logits.stride(0), heat, heat.stride(0), cutoffs, keys, **_sizes(vocab)
    )
    return out
