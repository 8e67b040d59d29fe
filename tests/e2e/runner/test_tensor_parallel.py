"""Tensor, context and expert parallelism, with each rank in a real process."""

from functools import partial

import pytest
from vllm import SamplingParams

from tests.helpers.drafts import (
    assert_drafts_match,
    forced_acceptance,
    read_rows,
    submit,
    watch_drafts,
)
from tests.helpers.engine import (
    BLOCK,
    EXACT,
    NO_LOOKUP,
    assert_all_accepted,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    prompts_of,
    with_good_drafter,
)
from tests.helpers.models import heads
from tests.helpers.steps import assert_acceptance_is_due

slow = pytest.mark.slow
TP = {"tensor_parallel_size": 2}
DCP = TP | {"decode_context_parallel_size": 2}
EP = TP | {"enable_expert_parallel": True}
# One is shorter than the world, and one spans several chunks and more than a block on each rank.
PROMPTS = prompts_of(1, 6, 2 * BLOCK + 9)
OPTIONS = dict(batch_sizes=[4], max_num_batched_tokens=100)


def block_bytes(worker):
    return sum(pages[0].nbytes for pages in worker.cache.lanes)


def serve_mtp(zoo, family, **options):
    """Return the draft counters, the steps, and one rank's cache bytes for each token."""
    target, spec = with_good_drafter(zoo, family, 3)
    with engine(target, spec, **OPTIONS, **options, **NO_LOOKUP) as llm:
        for _ in ("cold", "warm"):
            assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(24)))
        for stats in llm.collective_rpc("graph_stats"):
            assert options.get("enforce_eager") or stats["replays"] == stats["decode_steps"] > 0
        block_tokens = llm.llm_engine.engine_core.engine_core.scheduler.block_size
        return counters(llm), llm.steps, llm.collective_rpc(block_bytes)[0] / block_tokens


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("deepseek", {}, id="deepseek-graph"),
        pytest.param("deepseek", DCP, id="deepseek-dcp"),
        pytest.param("deepseek", TP, id="deepseek-tp", marks=slow),
        pytest.param("glm4_moe", EP, id="glm-ep", marks=slow),
    ],
)
def test_a_trained_mtp_module_is_accepted_as_on_one_eager_rank(zoo, family, options):
    (verified, accepted), _, one_rank = serve_mtp(zoo, family, enforce_eager=True)
    assert 0.3 * verified[0] < accepted[0] < verified[0] and accepted[2] > 0
    (_, also_accepted), steps, this_rank = serve_mtp(zoo, family, **options)
    if EXACT:
        assert also_accepted == accepted
    else:
        assert sum(step.accepted for step in steps) == sum(also_accepted) > 0
        assert_acceptance_is_due(steps, good_drafter_logits(zoo, family))
    if family == "deepseek":  # Tensor parallelism alone repeats the latent cache on every rank.
        assert this_rank == one_rank / options.get("decode_context_parallel_size", 1)


@slow
@pytest.mark.parametrize(("k", "options"), [(1, TP), (5, TP), (3, DCP)], ids=["1", "5", "3-dcp"])
def test_a_sharded_target_as_its_own_draft(zoo, k, options):
    target = zoo.target(num_key_value_heads=1)
    with engine(target, drafted_by(target, k), **OPTIONS, **options) as llm:
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(24)))
        assert_all_accepted(llm)

        submit(llm, [1, 2], SamplingParams(temperature=2.0, max_tokens=40, ignore_eos=True))
        for _ in range(6):
            llm.llm_engine.step()
        first, second = llm.collective_rpc(read_rows)
        assert first == second and len(next(iter(first.values()))[0]) > 6


@slow
def test_eagle3_drafts_under_context_parallelism(zoo):
    target = zoo.target("qwen3_moe", num_hidden_layers=4, num_key_value_heads=1)
    head = heads.specforge(zoo, target)
    spec = drafted_by(head, 3, "eagle3", **forced_acceptance(3))
    with engine(target, spec, **OPTIONS, **DCP) as llm:
        histories = watch_drafts(llm, PROMPTS, greedy(20))
    assert_drafts_match(histories, partial(head.module.drafts, target.module), 3)
