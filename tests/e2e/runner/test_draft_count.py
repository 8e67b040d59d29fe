"""Steps that verify fewer drafts than the configured K."""

from itertools import cycle

from tests.helpers.engine import (
    VARIANTS,
    assert_all_accepted,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    stats_of,
    worker_of,
)
from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting

ADAPTIVE = {"additional_config": {"npu_spec": {"adaptive": True}}}


def test_switching_k_keeps_the_text_and_the_drafts_cache(zoo, monkeypatch):
    choices = cycle([4, 0, 0, 4, 3, 1, 4, 0, 1, 1, 0, 3, 0, 4, 4])
    monkeypatch.setattr(AdaptiveDrafting, "choose", lambda *args, **kwargs: next(choices))
    target, prompts = zoo.target(), prompts_of(3, 20)
    with engine(target, drafted_by(target, 4), batch_sizes=[2], **ADAPTIVE) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(60)))
        assert_all_accepted(llm)
        stats = stats_of(llm)
        assert stats["replays"] == stats["decode_steps"] > 20 and stats["graphs"] == 4 * VARIANTS


def test_adaptive_drafting_with_real_timings(zoo):
    target, prompts = zoo.target(), prompts_of(3, 20)
    with engine(target, drafted_by(zoo.noisy(), 3), batch_sizes=[2], **ADAPTIVE) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(60)))
        assert set(stats_of(llm)["steps_by_k"]) == {0, 1, 2, 3} and counters(llm)[1][2] > 0


def test_a_number_of_drafts_for_each_batch_size(zoo):
    target = zoo.target()
    spec = drafted_by(
        target, 3, num_speculative_tokens_per_batch_size=[(1, 1, 3), (2, 2, 1), (3, 8, 0)]
    )
    with engine(target, spec, batch_sizes=[4]) as llm:
        runner, used = worker_of(llm).runner, []
        replay = runner.launcher.graphs.replay
        runner.launcher.graphs.replay = lambda key: used.append(key.k) or replay(key)
        prompts = prompts_of(3, 4, 5)
        assert_greedy(target, prompts, generate(llm, prompts, [greedy(n) for n in (5, 15, 40)]))
        assert_all_accepted(llm)
    assert used == sorted(used) and set(used) == {0, 1, 3}
