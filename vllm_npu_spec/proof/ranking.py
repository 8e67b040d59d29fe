"""Pick among the right ways of one work."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import inf

from vllm_npu_spec.ops.ways import ANY_SIZE, Choice
from vllm_npu_spec.proof.examiner import Verdict

NEAR_TIE = 0.03  # A plainer way keeps its place unless the other saves more than this share.
# The host works beside the card, but also runs the scheduler. A way's host time counts once it is
# over this share of the card's step.
HIDDEN_SHARE = 0.4
# An estimate of the card's idle time in a step that the host waits for: its own work for the step,
# and the launch of a replay. docs/dry-run.md has the sources.
WAIT_SECONDS = 1.6e-3


def fastest(
    verdicts: Mapping[str, Verdict], sizes: Sequence[int], step: Sequence[float], by_size: bool
) -> Choice:
    """`verdicts` are right ways, plainest first. `step` has the card's seconds, by timed size."""

    def cost(way: str, index: int) -> float:
        device, host = verdicts[way].device[index], verdicts[way].host[index]
        if device is None or host is None:
            return inf
        # What every way costs the host is that of the trial's own replay.
        host -= min(x for each in verdicts.values() if (x := each.host[index]) is not None)
        return device + max(0, host - HIDDEN_SHARE * step[index]) + WAIT_SECONDS * (way == "wait")

    def best(indices: Sequence[int]) -> str:
        chosen, *others = verdicts
        for way in others:
            ratios = [cost(way, index) / cost(chosen, index) for index in indices]
            if sum(ratios) / len(ratios) < 1 - NEAR_TIE:
                chosen = way
        return chosen

    if len(verdicts) == 1:
        return [(ANY_SIZE, next(iter(verdicts)))]
    if not by_size:
        return [(ANY_SIZE, best(range(len(sizes))))]
    # Each timed size stands for the sizes that are nearer to it than to the next, by their ratio.
    limits = [*(int((a * b) ** 0.5) for a, b in pairwise(sizes)), ANY_SIZE]
    ways = [best([index]) for index in range(len(sizes))]
    return [
        (n, way)
        for n, way, after in zip(limits, ways, [*ways[1:], None], strict=True)
        if way != after
    ]
