"""Each kind of attention in a card's precision, whatever `--dtype` is: tokens and drafts.

Sparse attention has its case in `test_sparse.py`.
"""

from functools import partial

import pytest
from vllm import SamplingParams

from tests.helpers.drafts import assert_drafts_are_drawn, watch_drafts
from tests.helpers.engine import (
    BLOCK,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    logits_along,
    prompt_without_ties,
    prompts_of,
    stats_of,
    with_good_drafter,
)
from tests.helpers.models import block_heads
from tests.helpers.oracle import assert_sampled
from tests.helpers.steps import assert_acceptance_is_due

K, LENGTH = 3, 24
PROMPTS = prompts_of(9, 2, BLOCK + 9)  # The last takes several chunks, and more than a block.
SAMPLED = SamplingParams(temperature=1.0, top_p=0.9, seed=3, max_tokens=8, ignore_eos=True)
OPTIONS = dict(dtype="bfloat16", batch_sizes=[4], max_num_seqs=4, max_num_batched_tokens=32)


def assert_serves(target, spec, drafter, first=PROMPTS[0]):
    prompts = [first, *PROMPTS[1:]]
    with engine(target, spec, **OPTIONS) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(LENGTH)), llm.exact)
        assert {step.accepted for step in llm.steps} >= {0, 1}
        assert_acceptance_is_due(llm.steps, drafter)

        (history,) = watch_drafts(llm, [first], SAMPLED)
        for text, drafts in history[:-1]:  # An eager last step makes no drafts.
            assert_drafts_are_drawn(text, drafts, drafter, SAMPLED, llm.exact)
        assert_sampled(target, first, history[-1][0][len(first) :], SAMPLED, exact=llm.exact)
        stats = stats_of(llm)
        assert stats["replays"] == stats["decode_steps"] > 0


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3_moe", id="gqa"),
        pytest.param("mistral", id="sliding-window"),
        pytest.param("deepseek", id="mla"),
        pytest.param("qwen3_5_moe", id="delta-rule"),
    ],
)
def test_tokens_and_drafts(zoo, family):
    assert_serves(*with_good_drafter(zoo, family, K), good_drafter_logits(zoo, family))


def test_a_block_drafters_tokens_and_drafts(zoo):
    target = zoo.target("qwen3", num_hidden_layers=3)
    prompt = prompt_without_ties(target)
    head = block_heads.z_lab(zoo, target, lesson=(prompt, LENGTH, K))
    drafter = partial(logits_along, partial(head.module.drafts, target.module))
    assert_serves(target, drafted_by(head, K, "dflash"), drafter, prompt)
