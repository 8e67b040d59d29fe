"""Adaptive drafting: the number of drafts that yields the most tokens a second."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

PRIOR = 0.8  # the acceptance that is assumed without evidence
DECAY = 0.99  # of the evidence, each step
LEAST_GAIN = 1.04  # in tokens over the next smaller choice, for one to be worth timing
TIMINGS = 2  # steps that it takes to trust a timing
# Steps until an unused k is timed again. The interval starts short, as the first timings may be of
# a cold machine. It grows up to a cap, as step times change when contexts grow.
FIRST_LIFE, LONGEST_LIFE = 64, 1024


@dataclass
class Timing:
    """The latest step times, in seconds a request. Noise only adds, so the minimum is used."""

    latest: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    taken_at: int = 0
    life: int = FIRST_LIFE

    def is_known(self, now: int) -> bool:
        if self.latest and now - self.taken_at > self.life:
            self.latest.clear()
            self.life = min(4 * self.life, LONGEST_LIFE)
        return len(self.latest) >= TIMINGS


class AdaptiveDrafting:
    """Measured acceptance decays towards `PRIOR`, so a drafter that was turned off is retried.

    The more a retry costs, the longer we wait before making one, so retries cost a few percent.
    """

    def __init__(self, choices: tuple[int, ...]) -> None:
        self.choices = choices
        self._tried = np.zeros(max(choices))  # by position, given that all before were accepted
        self._accepted = np.zeros(max(choices))
        self._steps = 0
        self._timings: dict[tuple[int, int], Timing] = defaultdict(Timing)

    def observe(
        self, size: int, k: int, seconds: float, verified: np.ndarray, accepted: np.ndarray
    ) -> None:
        """Take in a finished decode step of `size` requests."""
        positions = np.arange(len(self._tried))
        tried = (positions < verified[:, None]) & (positions <= accepted[:, None])
        self._tried = self._tried * DECAY + tried.sum(0)
        self._accepted = self._accepted * DECAY + (positions < accepted[:, None]).sum(0)
        self._steps += 1
        timing = self._timing(size, k)
        timing.latest.append(seconds / size)
        timing.taken_at = self._steps

    def choose(self, size: int, at_most: int) -> int:
        tokens, timings = self._tokens_a_step(), dict[int, Timing]()
        for k in self.choices:
            if k <= at_most and (not timings or tokens[k] > LEAST_GAIN * tokens[max(timings)]):
                timings[k] = self._timing(size, k)
        for k in reversed(timings):
            if not timings[k].is_known(self._steps):
                return k
        return max(timings, key=lambda k: tokens[k] / min(timings[k].latest))

    def _timing(self, size: int, k: int) -> Timing:
        """Similar batch sizes share a timing. Else each eager size would have to be timed anew."""
        return self._timings[round(4 * math.log2(size)), k]

    def _tokens_a_step(self) -> list[float]:
        """Expected tokens a step, by k. An unmeasured position takes the rate of the one before."""
        tokens, reach, rate = [1.0], 1.0, PRIOR
        for tried, accepted in zip(self._tried.tolist(), self._accepted.tolist(), strict=True):
            rate = (accepted + rate) / (tried + 1)
            reach *= rate
            tokens.append(tokens[-1] + reach)
        return tokens
