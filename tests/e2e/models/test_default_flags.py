"""Each kind of model and drafter with no flag, under sampling.

So the device picks the dtype, the limits, the cache's size and the graphs.
"""

from functools import partial

import pytest
from vllm import SamplingParams

from tests.helpers.engine import (
    assert_greedy,
    default_engine,
    drafted_by,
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
from tests.helpers.models.targets import ALL_KEYS
from tests.helpers.oracle import assert_sampled
from tests.helpers.steps import assert_acceptance_is_due

pytestmark = pytest.mark.slow
K, LENGTH = 3, 24
PROMPTS = prompts_of(9, 2, 140)
# As Qwen's generation configs have it.
SAMPLED = SamplingParams(
    temperature=0.6, top_k=20, top_p=0.95, seed=1, max_tokens=8, ignore_eos=True
)


def assert_serves(target, spec, drafter, first=PROMPTS[0]):
    prompts = [first, *PROMPTS[1:]]
    with default_engine(target, spec) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(LENGTH)), llm.exact)
        assert sum(step.accepted for step in llm.steps) > K
        assert_acceptance_is_due(llm.steps, drafter)
        (output,) = generate(llm, PROMPTS[:1], SAMPLED)
        assert_sampled(target, PROMPTS[0], output, SAMPLED, exact=llm.exact)
        stats = stats_of(llm)
        assert stats["replays"] == stats["decode_steps"] > 0


@pytest.mark.parametrize("family", ["glm5", "qwen3_5_moe", "minimax_m2", "kimi_k25", "gemma3"])
def test_families(zoo, family):
    changes = {"index_topk": ALL_KEYS} if family == "glm5" else {}  # for a card's half precision
    target, spec = with_good_drafter(zoo, family, K, **changes)
    # The trained hybrid has learnt only texts that grow from one token.
    assert_serves(target, spec, good_drafter_logits(zoo, family, **changes), *prompts_of(1))


@pytest.mark.parametrize(
    ("method", "make"), [("dflash", block_heads.z_lab), ("dspark", block_heads.deepspec)]
)
def test_block_drafters(zoo, method, make):
    target = zoo.target("qwen3", num_hidden_layers=3)
    prompt = prompt_without_ties(target)
    head = make(zoo, target, lesson=(prompt, LENGTH, K))
    drafter = partial(logits_along, partial(head.module.drafts, target.module))
    assert_serves(target, drafted_by(head, K, method), drafter, prompt)
