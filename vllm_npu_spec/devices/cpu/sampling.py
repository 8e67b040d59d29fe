"""The sampler's kernels. Each does only what a row asks for."""

import numpy as np
import torch
from numba import float32, njit, prange
from torch import Tensor

from vllm_npu_spec.devices.cpu.ops import as_op, match_torch_threads
from vllm_npu_spec.devices.cpu.rowwise import exp
from vllm_npu_spec.ops import sampling
from vllm_npu_spec.ops.noise import MASK, MULTIPLIERS, STRIDE
from vllm_npu_spec.ops.sampling import BUCKET


@as_op
def find_cutoffs(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    cutoffs = np.full(len(logits), -np.inf, np.float32)
    for index in torch.nonzero((min_p > 0) | (top_k < logits.shape[1]) | (top_p < 1))[:, 0]:
        row, count, mass = logits[index].numpy(), int(top_k[index]), float(top_p[index])
        peak, divisor = row.max(), float(temperature[index]) or 1
        if not np.isfinite(peak):
            continue
        cutoff = peak + divisor * float(min_p[index].log())
        if count < len(row):
            cutoff = max(cutoff, np.partition(row, -count)[-count])
        if mass < 1:
            kept = np.sort(row[row >= cutoff])
            below = np.exp((kept - peak) / divisor).cumsum(dtype=np.float64)
            cutoff = kept[below[:-1].searchsorted((1 - mass) * below[-1], "right")]
        cutoffs[index] = cutoff
    return torch.from_numpy(cutoffs)


@njit(error_model="numpy")
def _gumbel(key: int, index: int) -> np.float32:
    x = (key + index * STRIDE) & MASK
    x = ((x ^ (x >> 16)) * MULTIPLIERS[0]) & MASK
    x = ((x ^ (x >> 15)) * MULTIPLIERS[1]) & MASK
    uniform = min((float32(x ^ (x >> 15)) + float32(0.5)) / float32(2**32), float32(1 - 2**-24))
    return -np.log(-np.log1p(-uniform))


@njit(fastmath={"contract", "reassoc"}, error_model="numpy")
def _draw_row(row: np.ndarray, best: int, divisor: np.float32, cutoff: np.float32, key: int) -> int:
    peak, scale, first, record = row[best], float32(1) / divisor, 0, float32(-np.inf)
    for start in range(0, len(row), BUCKET):
        bucket, mass = row[start : start + BUCKET], float32(0)
        for i in range(len(bucket)):
            weight = exp((bucket[i] - peak) * scale)
            mass += weight if bucket[i] >= cutoff else float32(0)
        merit = np.log(mass) + _gumbel(key, BUCKET + start // BUCKET)
        if merit > record:
            first, record = start, merit
    record = float32(-np.inf)
    for token in range(first, min(first + BUCKET, len(row))):
        merit = (row[token] - peak) * scale + _gumbel(key, token - first)
        if row[token] >= cutoff and merit > record:
            best, record = token, merit
    return best


@njit("void(i8[::1], f4[:, ::1], f4[:], f4[:], i8[:])", parallel=True, cache=True)
def _draw_rows(
    tokens: np.ndarray, logits: np.ndarray, heat: np.ndarray, cutoffs: np.ndarray, keys: np.ndarray
) -> None:
    for row in prange(len(tokens)):
        if heat[row]:
            tokens[row] = _draw_row(logits[row], tokens[row], heat[row], cutoffs[row], keys[row])


@as_op
def draw_tokens(logits: Tensor, temperature: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
    tokens = logits.numpy().argmax(1)
    match_torch_threads()
    _draw_rows(tokens, logits.numpy(), temperature.numpy(), cutoffs.numpy(), keys.numpy())
    return torch.from_numpy(tokens)


@as_op
def summarise_rows(
    logits: Tensor, tokens: Tensor, asking: Tensor, best: int
) -> tuple[Tensor, Tensor, Tensor]:
    def spread(part: Tensor) -> Tensor:
        return part.new_zeros((len(logits), *part.shape[1:])).index_put_((asking,), part)

    totals, ids, ranks = sampling.summarise(logits[asking], tokens[asking], best)
    return spread(totals), spread(ids), spread(ranks)
