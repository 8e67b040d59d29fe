"""Adaptive drafting: the number of drafts that yields the most tokens a second."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

PRIOR = 0.8  # the acceptance that is assumed without evidence
DECAY = 0.99  # of the evidence from all requests, each step
OWN_DECAY = 0.9  # of a request's own, as a text turns from copying to writing and back
OWN_DOUBT = 4  # the drafts of its own at which a request counts as much as what all suggest
LEAST_GAIN = 1.04  # in tokens over the next smaller choice, for one to be worth timing
TIMINGS = 2  # steps that it takes to trust a timing
# Steps until an unused k is timed again. The interval starts short, as the first timings may be of
# a cold machine. It grows up to a cap, as step times change when contexts grow.
FIRST_LIFE, LONGEST_LIFE = 64, 1024


class Acceptance:
    """How often drafts stand, by position, given that all before them stood.

    Evidence decays towards `PRIOR`, so a drafter that was turned off is retried. The more a retry
    costs, the longer we wait before making one, so retries cost a few percent.
    """

    def __init__(self, num_rows: int, most: int) -> None:
        self._positions = np.arange(most)
        self._all = np.zeros((2, most))  # drafts tried, and accepted
        self._own = np.zeros((2, num_rows, most))

    def forget(self, row: int) -> None:
        self._own[:, row] = 0

    def observe(self, rows: list[int], verified: np.ndarray, accepted: np.ndarray) -> None:
        counts = np.stack([np.minimum(verified, accepted + 1), accepted])
        seen = self._positions < counts[..., None]
        self._all = self._all * DECAY + seen.sum(1)
        self._own[:, rows] = self._own[:, rows] * OWN_DECAY + seen

    def tokens_a_step(self, rows: list[int]) -> np.ndarray:
        """Of these requests together, by k. An unmeasured position follows the one before it."""
        tokens, reach = [float(len(rows))], np.ones(len(rows))
        usual, rates = PRIOR, np.full(len(rows), PRIOR)
        for (tried, accepted), (own_tried, own_accepted) in zip(
            self._all.T.tolist(), self._own[:, rows].transpose(2, 0, 1), strict=True
        ):
            before, usual = usual, (accepted + usual) / (tried + 1)
            expected = np.minimum(rates * (usual / before), 1)
            rates = (own_accepted + OWN_DOUBT * expected) / (own_tried + OWN_DOUBT)
            reach *= rates
            tokens.append(tokens[-1] + reach.sum())
        return np.array(tokens)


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
    def __init__(self, choices: tuple[int, ...], num_rows: int) -> None:
        self.choices, self.acceptance = choices, Acceptance(num_rows, max(choices))
        self._steps = 0
        self._timings: dict[tuple[int, int], Timing] = defaultdict(Timing)

    def observe(self, size: int, k: int, seconds: float) -> None:
        """Take in the time of a decode step of `size` requests."""
        self._steps += 1
        timing = self._timing(size, k)
        timing.latest.append(seconds / size)
        timing.taken_at = self._steps

    def choose(self, size: int, at_most: int, tokens: np.ndarray) -> int:
        """`tokens` is what the step would yield, by k."""
        timings = dict[int, Timing]()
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
