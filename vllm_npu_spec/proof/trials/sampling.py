"""The sampler's trial; and for `check` its kernels against NumPy, with each case's error."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.ops import noise
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.sampling import BUCKET, DrawParams
from vllm_npu_spec.proof.compare import DEVICE, DTYPE, compare, on_device
from vllm_npu_spec.proof.trials.trial import Load, Trial, on_both

VOCAB = 151_936


def _mix(x: np.ndarray) -> np.ndarray:
    for shift, factor in zip((16, 15), noise.MULTIPLIERS, strict=True):
        x = (x ^ (x >> shift)) * factor & noise.MASK
    return x ^ (x >> 15)


def _gumbel(keys: np.ndarray, count: int) -> np.ndarray:
    bits = _mix((keys[:, None] + np.arange(count) * noise.STRIDE) & noise.MASK)
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))


def _settings(rows: list[list[float]]) -> DrawParams:
    return DrawParams(*on_device(torch.tensor(rows, dtype=torch.float32)).unbind(1))


def hashes() -> Iterator[float | None]:
    words = np.array([noise.seed_words(seed) for seed in (0, 1, -1, 2**63 - 1, -(2**63))])
    positions = np.array([0, 1, 4095, 70_000, 262_143])
    keys = _mix(positions ^ words[:, 0]) ^ words[:, 1]
    inputs, index = map(DEVICE.upload, (words, positions)), DEVICE.upload(np.arange(1400))
    find_keys = partial(noise.keys, *inputs)
    want = [torch.from_numpy(x) for x in (keys, _gumbel(keys, 1400))]
    yield compare(lambda _: (find_keys(), noise.gumbel(find_keys(), index)), want)


def cut_offs() -> Iterator[float | None]:
    """Forty tokens stand out, with logits 0, -1/8, -2/8 and so on; no sum is close to a top-p."""
    ranks = torch.rand(5, VOCAB).argsort()
    logits = on_device(torch.where(ranks < 40, ranks / -8, -50).to(DTYPE))
    rows: list[list[float]] = [[1, 0, VOCAB, 1], [1, 0, 1, 1], [0.5, 0, 30, 0.8]]
    rows += [[2, 0.5, VOCAB, 1], [1, 0, 9, 0.6]]
    counts = [VOCAB]
    for temperature, min_p, top_k, top_p in rows[1:]:
        weights = np.exp(np.arange(min(top_k, 40)) / -8 / temperature)
        mass = weights[weights >= min_p].cumsum()
        counts.append(int((mass < top_p * mass[-1]).sum()) + 1)
    settings, want = _settings(rows), ranks < torch.tensor(counts)[:, None]

    def kept(shortlist: int | None, _: object) -> Tensor:
        return logits >= DEVICE.kernels.cutoffs(logits, settings, shortlist)[:, None]

    for shortlist in (None, 128):
        yield compare(partial(kept, shortlist), want)


def draws() -> Iterator[float | None]:
    """With a cutoff that empties most blocks, with none, and greedy."""
    rng, heats = np.random.default_rng(0), np.array([1, 0.6, 2, 1, 0])
    logits = torch.from_numpy(3 * rng.standard_normal((5, VOCAB))).to(DTYPE)
    keys, cutoffs = rng.integers(2**32, size=5), np.array([-np.inf, 9, 9, 4, -np.inf], np.float32)
    wide = logits.double().numpy()
    scaled = np.where(wide >= cutoffs[:, None], wide / np.where(heats, heats, 1)[:, None], -1e30)
    blocks, gumbel = scaled.reshape(5, -1, BUCKET), _gumbel(keys, BUCKET + VOCAB // BUCKET)
    block = (np.logaddexp.reduce(blocks, -1) + gumbel[:, BUCKET:]).argmax(-1)
    drawn = block * BUCKET + (blocks[range(5), block] + gumbel[:, :BUCKET]).argmax(-1)
    want = torch.from_numpy(np.where(heats, drawn, wide.argmax(-1)))
    settings = _settings([[heat, 0, VOCAB, 1] for heat in heats])
    inputs = on_device(logits), settings, DEVICE.upload(cutoffs), DEVICE.upload(keys)
    yield compare(lambda _: DEVICE.kernels.draw(*inputs), want)


def sampling(load: Load, vocab: int) -> Trial:
    """Forty tokens stand out, so that no cut-off and no draw is near a tie."""

    def prepare(kernels: Kernels, logits: Tensor, rows: Tensor, keys: Tensor) -> Any:
        settings = DrawParams(*rows.unbind(1))
        return lambda: kernels.draw(logits, settings, kernels.cutoffs(logits, settings, None), keys)

    ranks, kinds = torch.rand(load.tokens, vocab).argsort(), [[1, 0, 9, 0.6], [2, 0.5, vocab, 1]]
    logits = torch.where(ranks < 40, ranks / -8, -50).to(load.dtype)
    rows = torch.tensor([kinds[row % 2] for row in range(load.tokens)], dtype=torch.float32)
    return on_both(prepare, logits, rows, torch.randint(2**32, (load.tokens,)))
