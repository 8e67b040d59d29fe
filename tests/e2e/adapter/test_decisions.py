"""The front end decides once, from both models, and the workers keep to it."""

import pickle
from dataclasses import replace as with_fields

import pytest
from vllm.config import replace

from tests.helpers.configs import configure
from tests.helpers.engine import (
    DEVICE,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    worker_of,
)
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.spec_decode.fitting import on_drafter_ranks

K, ON_ASCEND = 4, "npu" in DEVICE


def with_wide_drafter(zoo):
    drafter = zoo.target(num_attention_heads=32, num_key_value_heads=1)
    return zoo.target(), drafted_by(drafter, K)


def test_a_drafters_shape_counts_in_the_front_end_and_not_again(zoo):
    """So many drafts leave an MLA drafter no room for slack rows. The target would have it."""
    target, spec = zoo.target(), drafted_by(zoo.target("deepseek_v2"), 8)
    config = configure(target, speculative_config=spec, tensor_parallel_size=2)
    assert config.scheduler_config.async_scheduling and Decisions.of(config).waits == ON_ASCEND
    assert Decisions.of(config).slack == (0 if ON_ASCEND else 8)

    in_worker = pickle.loads(pickle.dumps(config))
    draft = in_worker.speculative_config.draft_model_config
    own = replace(on_drafter_ranks(in_worker), model_config=draft, quant_config=None)
    assert Decisions.of(own) == Decisions.of(in_worker) == Decisions.of(config)
    assert own.scheduler_config.async_scheduling == config.scheduler_config.async_scheduling


@pytest.mark.slow
def test_two_ranks_serve_a_drafter_with_other_head_counts(zoo):
    (target, spec), prompts = with_wide_drafter(zoo), prompts_of(5, 30)
    with engine(target, spec, batch_sizes=[2], tensor_parallel_size=2) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(20)))
        assert min(counters(llm)[0]) > 0


def test_a_length_outside_its_slack_raises(zoo):
    spec = drafted_by(zoo.target(seed=9), K)  # It is rejected, so the scheduler runs ahead.
    with engine(zoo.target(), spec, enforce_eager=True, async_scheduling=True) as llm:
        launcher = worker_of(llm).runner.launcher
        launcher.decisions = with_fields(launcher.decisions, slack=K - 1)
        with pytest.raises(RuntimeError, match=f"{K} tokens ahead.*slack of 0 to {K - 1}"):
            generate(llm, prompts_of(20), greedy(8))
