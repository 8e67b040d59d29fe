"""Prefix caching for hybrid models, from snapshots of their recurrent state."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from vllm import SamplingParams

from tests.helpers.drafts import assert_best_drafts, forced_acceptance, submit, watch_drafts
from tests.helpers.engine import (
    BLOCK,
    EXACT,
    NO_LOOKUP,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    run,
    worker_of,
)
from tests.helpers.models import heads
from tests.helpers.models.hybrid import LARGE_STATE, hybrid_with_mtp
from tests.helpers.oracle import assert_sampled
from tests.helpers.sessions import Client

slow = pytest.mark.slow
LONG = {"max_model_len": 6 * BLOCK, "batch_sizes": [4]}
MTP = {"method": "mtp", "num_speculative_tokens": 3}


def answer(llm, prompt, tokens=6, **options):
    """The target's own answer, and how many of the prompt's tokens were cached."""
    (result,) = run(llm, [prompt], greedy(tokens, **options))
    output = list(result.outputs[0].token_ids)
    assert_greedy(llm.checkpoint, [prompt], [output])
    return output, result.num_cached_tokens


def last_edge(prompt):
    return (len(prompt) - 1) // BLOCK * BLOCK


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_moe", pytest.param("qwen3_5", marks=slow), pytest.param("qwen3_next", marks=slow)],
)
def test_each_turn_starts_from_the_prompt_before_it_and_accepts_as_from_cold(zoo, family):
    """The answers cross the edges of blocks, where vLLM's own manager would publish a state."""
    target, _ = zoo.with_mtp(family, True)
    turns, prompts = prompts_of(BLOCK + 9, BLOCK - 21, BLOCK - 10, BLOCK), []
    with engine(target, MTP, **LONG, **NO_LOOKUP) as llm:
        text = []
        for turn in turns:
            output, cached = answer(llm, text + turn, 16)
            assert cached == (last_edge(prompts[-1]) if prompts else 0)
            prompts.append(text + turn)
            text = prompts[-1] + output
        warm = [(step.text, step.accepted) for step in llm.steps]
        llm.steps.clear()
        for prompt in prompts:
            assert llm.reset_prefix_cache()
            assert answer(llm, prompt, 16)[1] == 0
        assert sum(accepted for _, accepted in warm) > 0
        assert not EXACT or warm == [(step.text, step.accepted) for step in llm.steps]


class TestOneEngine:
    @pytest.fixture(
        scope="class",
        params=[
            {},
            pytest.param({"async_scheduling": False, "max_num_batched_tokens": 24}, marks=slow),
            pytest.param({"tensor_parallel_size": 2}, marks=slow),
        ],
        ids=["async", "small-chunks", "tp2"],
    )
    def llm(self, zoo, request):
        target, _ = hybrid_with_mtp(zoo, "qwen3_5", **LARGE_STATE)
        with engine(target, MTP, **LONG, **request.param) as llm:
            yield llm

    @pytest.mark.parametrize("past", [-1, 0, 1, 2])
    def test_a_prompt_that_ends_on_or_beside_an_edge(self, llm, past):
        (prompt,) = prompts_of(2 * BLOCK + past, seed=10 + past)
        output, _ = answer(llm, prompt)
        assert answer(llm, prompt)[1] == last_edge(prompt)
        assert answer(llm, [*prompt, *output, 5])[1] == last_edge(prompt)

    def test_a_shared_system_prompt_is_cached_from_the_third_request(self, llm):
        system, *questions = prompts_of(BLOCK + 5, *[BLOCK] * 4, seed=1)
        assert [answer(llm, system + each)[1] for each in questions] == [0, 0, BLOCK, BLOCK]

    def test_equal_prompts_in_one_step_wait_for_the_first_ones_state(self, llm):
        (prompt,) = prompts_of(BLOCK + 7, seed=2)
        params = [SamplingParams(seed=seed, max_tokens=8, ignore_eos=True) for seed in range(3)]
        results = run(llm, [prompt] * 3, params)
        assert [result.num_cached_tokens for result in results] == [0, BLOCK, BLOCK]
        for result, each in zip(results, params, strict=True):
            assert_sampled(llm.checkpoint, prompt, list(result.outputs[0].token_ids), each)

    def test_a_snapshot_that_lost_one_block_is_not_used(self, llm):
        (prompt,), manager = prompts_of(BLOCK + 7, seed=3), scheduler_of(llm)._snapshots
        assert llm.reset_prefix_cache() and manager.parts > 1
        for place in (0, -1):
            answer(llm, prompt)
            parts = [b.block_id for b in manager.block_pool.blocks if b.block_hash_num_tokens]
            own = [i for i in parts if manager.block_pool.blocks[i].block_hash[-1]]
            manager.block_pool.evict_blocks({own[place]})
            assert answer(llm, prompt)[1] == 0
            assert answer(llm, prompt)[1] == BLOCK
            assert llm.reset_prefix_cache()

    def test_a_decoding_request_holds_no_snapshot(self, llm):
        submit(llm, *prompts_of(BLOCK + 7, seed=4), greedy(12))
        held = []
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            held.append(sum(map(len, scheduler_of(llm)._snapshots.req_to_blocks.values())))
        assert any(held) and not any(held[-3:])

    def test_a_session_goes_on_from_its_last_inputs_snapshot(self, llm, monkeypatch):
        client, starts, (first, second) = Client(llm), [], prompts_of(2 * BLOCK + 3, 9, seed=5)
        schedule = client.scheduler.schedule

        def listen(*args, **kwargs):
            step = schedule(*args, **kwargs)
            starts.extend(new.num_computed_tokens for new in step.scheduled_new_reqs)
            return step

        monkeypatch.setattr(client.scheduler, "schedule", listen)
        for prompt in (first, second):
            client.send("session", prompt)
            client.run()
        client.assert_greedy()
        client.close()
        assert starts == [0, 2 * BLOCK]


def test_a_preempted_request_comes_back_from_its_snapshot_into_clean_blocks(zoo):
    """Every free block holds NaN, as a snapshot's bytes may."""
    target, _ = hybrid_with_mtp(zoo, "qwen3_5", **LARGE_STATE)
    (prompt,), outputs = prompts_of(BLOCK + 5), []
    with engine(target, MTP, **LONG) as llm:
        with torch.inference_mode():
            for lane in worker_of(llm).cache.lanes:
                lane[1:] = torch.nan
        scheduler, snapshots = scheduler_of(llm), worker_of(llm).cache.snapshots
        snapshots.restore = Mock(wraps=snapshots.restore)
        submit(llm, prompt, greedy(BLOCK + 20))
        while llm.llm_engine.has_unfinished_requests():
            outputs += llm.llm_engine.step()
            for request in scheduler.running[:]:
                if request.num_output_tokens > (2, BLOCK, 10**6)[request.num_preemptions]:
                    scheduler.running.remove(request)
                    scheduler._preempt_request(request, 0.0)
        assert snapshots.restore.call_count == 2
    assert_greedy(target, [prompt], [list(outputs[-1].outputs[0].token_ids)])


def test_a_cache_with_no_room_for_a_snapshot_serves_without_one(zoo):
    target, _ = hybrid_with_mtp(zoo, "qwen3_5")
    tight = {"max_model_len": 3 * BLOCK, "num_gpu_blocks_override": 4, "enforce_eager": True}
    with engine(target, **tight) as llm:
        (prompt,) = prompts_of(2 * BLOCK + 5)
        assert [answer(llm, prompt)[1] for _ in range(2)] == [0, 0]


@slow
def test_under_context_parallelism_an_edge_is_that_of_both_ranks_blocks(zoo):
    target, _ = hybrid_with_mtp(zoo, "qwen3_5", num_key_value_heads=1)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with engine(target, MTP, **LONG, **ranks) as llm:
        (prompt,) = prompts_of(3 * BLOCK + 5)
        assert [answer(llm, prompt)[1] for _ in range(2)] == [0, 2 * BLOCK]


@slow
def test_an_eagle3_head_drafts_right_after_a_hit(zoo):
    target, _ = hybrid_with_mtp(zoo, "qwen3_5")
    head = heads.specforge(zoo, target)
    (prompt,) = prompts_of(2 * BLOCK + 1)
    with engine(target, drafted_by(head, 2, "eagle3", **forced_acceptance(2)), **LONG) as llm:
        generate(llm, [prompt], greedy(1))
        histories = watch_drafts(llm, [prompt], greedy(6))
        assert run(llm, [prompt], greedy(1))[0].num_cached_tokens == 2 * BLOCK
    assert_best_drafts(histories, partial(head.module.drafts, target.module), 2)
