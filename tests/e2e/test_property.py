"""Random arrivals, aborts, lengths, options, K and cache pressure, against transformers."""

import random

import pytest
from vllm import SamplingParams
from vllm.inputs import TokensPrompt

from tests.e2e.engine import BLOCK, counters, engine, with_good_drafter, worker_of
from tests.e2e.oracle import assert_sampled
from tests.e2e.workload import assert_right_length, random_options, random_prompt

MAX_LEN = BLOCK + 24
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 9))]


def preemptions(llm):
    return next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_engine_gives_the_targets_tokens(zoo, seed, monkeypatch):
    monkeypatch.setenv("NPU_SIM_SHARED_BLOCKS", "1")  # `vllm-npu-spec check` tests this on a card.
    rng = random.Random(seed)
    family = ("llama", "deepseek", "mistral")[seed % 3]
    target, spec = with_good_drafter(zoo, family, k=rng.randint(1, 7))
    options = dict(
        max_model_len=MAX_LEN,
        max_num_seqs=5,
        max_num_batched_tokens=rng.choice([48, 200]),
        num_gpu_blocks_override=6,
        async_scheduling=seed % 4 != 2,
    )
    with engine(target, spec, [rng.randint(1, 3), 4], **options) as llm:
        core, live, checked = llm.llm_engine, {}, 0
        pool = core.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        free_blocks, sent = pool.get_num_free_blocks(), 0

        def wants_more():  # When the cache runs out is chance, and differs between devices.
            return sent < (50 if preemptions(llm) else 200)

        while wants_more() or core.has_unfinished_requests():
            while wants_more() and rng.random() < 0.4:
                sent += 1
                name, prompt = f"r{sent}", random_prompt(rng, MAX_LEN - 1)
                if rng.random() < 0.4:  # It will soon want another block.
                    prompt = prompt[: BLOCK - 3] + [1] * (BLOCK - 3 - len(prompt))
                params = SamplingParams(**random_options(rng))
                live[name] = prompt, params
                core.add_request(name, TokensPrompt(prompt_token_ids=prompt), params.clone())
            if live and rng.random() < 0.05:
                name = rng.choice(sorted(live))
                core.abort_request([name])
                del live[name]
            for result in core.step() if core.has_unfinished_requests() else ():
                if result.finished:
                    prompt, params = live.pop(result.request_id)
                    output = list(result.outputs[0].token_ids)
                    assert_sampled(target, prompt, output, params)
                    assert_right_length(prompt, output, params, MAX_LEN)
                    checked += 1
        for _ in range(3):  # The step in flight, and the notice of the last finished requests.
            core.engine_core.get_output()
        assert not live and checked > 30
        assert pool.get_num_free_blocks() == free_blocks
        assert not worker_of(llm).runner.requests
        assert counters(llm)[1][0] > 0
        assert preemptions(llm) > 0
