"""The adaptive policy, in a simulated engine whose step times are given."""

from collections import Counter, deque

import numpy as np
import pytest

from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting

# The time of a step by k, where plain decoding takes 1. At k = 0 the drafter still runs once.
HEAD = {0: 1.04, 1: 1.08, 3: 1.3}
DRAFT_MODEL = {0: 1.07, 1: 1.1, 3: 1.28}
LONG = {0: 1.04, 1: 1.12, 3: 1.35, 7: 2.1}
COMPUTE_BOUND = {0: 1.05, 1: 1.9, 3: 3.6}


class Engine:
    """Verifies the drafts of the step before, and reports each step one step late."""

    def __init__(self, costs):
        self.costs, self.policy = costs, AdaptiveDrafting(tuple(costs), 256)
        self.rng, self.drafted, self.unread = np.random.default_rng(0), 0, deque()

    def run(self, steps, rates, sizes=(1,), at_most=7, slowed=lambda k: 1):
        """Return the speed over plain decoding, and the share of each k."""
        tokens, time, chosen = 0, 0, Counter()
        for _ in range(steps):
            size = int(self.rng.choice(sizes))
            rows, acceptance = list(range(size)), self.policy.acceptance
            k = self.policy.choose(size, at_most, acceptance.tokens_a_step(rows))
            verified, self.drafted = min(k, self.drafted), k
            agrees = self.rng.random((size, max(self.costs))) < rates
            accepted = np.minimum(agrees.cumprod(1).sum(1), verified)
            measured = self.costs[k] * size * slowed(k) * (1 + self.rng.exponential(0.03))
            self.unread.append(((size, k, measured), (rows, np.full(size, verified), accepted)))
            if len(self.unread) > 1:
                timing, drafts = self.unread.popleft()
                self.policy.observe(*timing)
                acceptance.observe(*drafts)
            tokens, time = tokens + 1 + accepted.mean(), time + self.costs[k]
            chosen[k] += 1 / steps
        return tokens / time, chosen


@pytest.mark.parametrize("costs", [HEAD, DRAFT_MODEL, COMPUTE_BOUND])
@pytest.mark.parametrize("sizes", [(1,), (16,), range(100, 256)])
def test_a_drafter_that_is_always_wrong_costs_little(costs, sizes):
    assert Engine(costs).run(3000, 0, sizes)[0] > 0.9


@pytest.mark.parametrize("costs", [HEAD, DRAFT_MODEL])
def test_it_gives_up_within_one_answer(costs):
    assert Engine(costs).run(150, 0)[0] > 0.9


@pytest.mark.parametrize(
    ("costs", "rates", "best"),
    [(HEAD, 0.8, 3), (HEAD, [0.7, 0.05, 0.05], 1), (COMPUTE_BOUND, 0.4, 0)],
)
def test_it_settles_on_the_count_that_pays(costs, rates, best):
    assert Engine(costs).run(1000, rates)[1][best] > 0.8


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("costs", [HEAD, DRAFT_MODEL])
def test_it_stops_and_resumes_as_the_text_changes(costs, size):
    engine = Engine(costs)
    for _ in range(2):
        engine.run(400, 0, [size])
        assert engine.run(500, 0, [size])[1][3] < 0.03
        engine.run(400, 0.8, [size])
        assert engine.run(500, 0.8, [size])[1][3] > 0.95


def test_answers_that_copy_take_the_long_step_and_the_others_do_not():
    """They alternate, each about a hundred tokens long."""
    engine, chat, copying = Engine(LONG), [], []
    for _ in range(30):
        for shares, steps, rate in ((chat, 50, 0.45), (copying, 20, 0.95)):
            engine.policy.acceptance.forget(0)
            shares.append(engine.run(steps, rate)[1][7])
    assert np.mean(chat) < 0.1 and np.mean(copying) > 0.6


def test_a_timing_from_a_cold_machine_is_soon_replaced():
    engine = Engine(HEAD)
    engine.run(20, 0.8, slowed=lambda k: 10 if k == 3 else 1)
    engine.run(60, 0.8)
    assert engine.run(100, 0.8)[1][3] > 0.9


def test_it_keeps_to_the_limit_for_the_batch_size():
    assert set(Engine(HEAD).run(200, 0.9, at_most=2)[1]) == {0, 1}
    assert set(Engine(HEAD).run(200, 0.9, at_most=0)[1]) == {0}
