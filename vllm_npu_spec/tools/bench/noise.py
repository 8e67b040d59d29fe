"""How far a ratio of two speeds can be trusted."""

import math
from statistics import pvariance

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


def _student_t(freedom: int) -> float:
    """The 97.5% quantile. From 5 degrees of freedom on, the series is within 0.5% of it."""
    return {2: 4.303, 3: 3.182, 4: 2.776}.get(freedom, 1.96 + 2.4 / freedom + 3 / freedom**2)
