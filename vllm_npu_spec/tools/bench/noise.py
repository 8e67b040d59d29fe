"""How far a ratio of two speeds can be trusted."""

import math
from functools import cache
from statistics import pvariance

import mpmath

from vllm_npu_spec.tools.bench.workload import Sample

FEWEST_TURNS = 3


def speedup_range(turns: list[Sample], baseline: list[Sample]) -> tuple[float, float] | None:
    """The 95% confidence interval of the ratio of total speeds, or None with too few turns.

    It is a jackknife: how much the ratio's logarithm moves as each pair of turns is left out.
    What slows both turns of a pair cancels. What is left is noise, and how prompts differ.
    """
    pairs = [(a, b) for a, b in zip(turns, baseline, strict=True) if a.tokens and b.tokens]
    if (count := len(pairs)) < FEWEST_TURNS:
        return None

    def log_ratio(kept: list[tuple[Sample, Sample]]) -> float:
        ours, theirs = (
            sum(turn.tokens for turn in side) / sum(turn.seconds for turn in side)
            for side in zip(*kept, strict=True)
        )
        return math.log(ours / theirs)

    left_out = [log_ratio(pairs[:i] + pairs[i + 1 :]) for i in range(count)]
    margin = _student_t(count - 1) * math.sqrt((count - 1) * pvariance(left_out))
    return math.exp(log_ratio(pairs) - margin), math.exp(log_ratio(pairs) + margin)


@cache
def _student_t(freedom: int) -> float:
    """The 97.5% quantile. mpmath comes with torch, so a verdict needs no SciPy."""

    def both_tails(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)

    return float(mpmath.findroot(lambda t: both_tails(t) - 0.05, 2))
