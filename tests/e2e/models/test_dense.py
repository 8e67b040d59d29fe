"""Dense models give transformers' tokens, with and without a drafter."""

import pytest

from tests.helpers.engine import (
    assert_all_accepted,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    stats_of,
)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
def test_a_target_as_its_own_draft_is_always_accepted(zoo, family):
    target, prompts = zoo.target(family), prompts_of(3, 40, 140)
    with engine(target, drafted_by(target, 3), max_num_batched_tokens=64) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(24)))
        assert_all_accepted(llm)
        stats = stats_of(llm)
        assert stats["replays"] == stats["decode_steps"] > 0


@pytest.mark.parametrize("eager", [False, True])
def test_without_a_drafter(zoo, eager):
    target, prompts = zoo.target(), prompts_of(1, 9, 130)
    with engine(target, enforce_eager=eager) as llm:
        assert_greedy(target, prompts, generate(llm, prompts))
        stats = stats_of(llm)
        assert stats["replays"] == (0 if eager else stats["decode_steps"])
        assert stats["decode_steps"] == 15
