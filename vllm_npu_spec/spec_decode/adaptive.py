"""Adaptive drafting: the number of drafts that yields the most tokens a second."""

from collections import defaultdict, deque
from statistics import median

import numpy as np

PRIOR = 0.8  # the acceptance that is assumed without evidence
DECAY = 0.99  # of the evidence, each step
TIMINGS = 3  # steps that it takes to trust a timing
TIMING_LIFE = 1000  # steps; contexts grow, so a timing does not hold for ever


class AdaptiveDrafting:
    """Evidence fades towards a hopeful prior, so a drafter that was given up is tried again."""

    def __init__(self, choices: tuple[int, ...]) -> None:
        self.choices = choices
        self._tried = np.zeros(max(choices))  # by position, given that all before were accepted
        self._accepted = np.zeros(max(choices))
        self._steps = 0
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=2 * TIMINGS - 1)
        )
        self._timed_at: dict[tuple[int, int], int] = {}

    def observe(
        self, size: int, k: int, seconds: float, verified: np.ndarray, accepted: np.ndarray
    ) -> None:
        """Take in a finished decode step of `size` requests."""
        positions = np.arange(len(self._tried))
        tried = (positions < verified[:, None]) & (positions <= accepted[:, None])
        self._tried = self._tried * DECAY + tried.sum(0)
        self._accepted = self._accepted * DECAY + (positions < accepted[:, None]).sum(0)
        self._steps += 1
        self._seconds[size, k].append(seconds)
        self._timed_at[size, k] = self._steps

    def choose(self, size: int, at_most: int) -> int:
        choices = [k for k in self.choices if k <= at_most]
        for k in reversed(choices):
            if self._steps - self._timed_at.get((size, k), self._steps) > TIMING_LIFE:
                self._seconds[size, k].clear()
            if len(self._seconds[size, k]) < TIMINGS:
                return k
        tokens = self._tokens_a_step()
        return max(choices, key=lambda k: tokens[k] / median(list(self._seconds[size, k])))

    def _tokens_a_step(self) -> list[float]:
        """By k. A position without evidence is taken to do as well as the one before."""
        tokens, reach, rate = [1.0], 1.0, PRIOR
        for tried, accepted in zip(self._tried.tolist(), self._accepted.tolist(), strict=True):
            rate = (accepted + rate) / (tried + 1)
            reach *= rate
            tokens.append(tokens[-1] + reach)
        return tokens
