"""Random arrivals, aborts, lengths, options, K and cache pressure, against transformers."""

import copy
import random
import re

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.inputs import TokensPrompt
from vllm.v1.serial_utils import MsgpackEncoder

from tests.helpers.drafts import assert_drafts_are_drawn, read_rows
from tests.helpers.engine import (
    BLOCK,
    counters,
    drafted_by,
    engine,
    good_drafter_logits,
    stats_of,
    with_good_drafter,
    worker_of,
)
from tests.helpers.models.hybrid import HYBRIDS
from tests.helpers.models.targets import VOCAB
from tests.helpers.oracle import TOKENIZER, assert_sampled
from tests.helpers.workload import EXTREMES, assert_right_length, random_options, random_prompt
from vllm_npu_spec.adapter.refusals.requests import ENGINE_FIELDS, SAMPLER_FIELDS

MAX_LEN = BLOCK + 24
PROMPT = TokensPrompt(prompt_token_ids=[1, 2, 3])
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 9))]
MORE_FAMILIES = {20: "glm5", 23: "qwen3_5_moe", 26: "qwen3_5_moe"}  # by seed
SEEDS += [pytest.param(seed, marks=pytest.mark.slow) for seed in MORE_FAMILIES]


def preemptions(llm):
    return next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_engine_gives_the_targets_tokens(zoo, seed, monkeypatch):
    monkeypatch.setenv("NPU_SIM_SHARED_BLOCKS", "1")  # `vllm-npu-spec check` tests this on a card.
    rng = random.Random(seed)
    family = MORE_FAMILIES.get(seed) or ("llama", "deepseek", "mistral")[seed % 3]
    target, spec = with_good_drafter(zoo, family, k=rng.randint(1, 7))
    nearly_full = BLOCK - 3 - spec["num_speculative_tokens"] * (family in HYBRIDS)
    options = dict(
        max_model_len=MAX_LEN,
        max_num_seqs=5,
        max_num_batched_tokens=rng.choice([48, 200]),
        num_gpu_blocks_override=6,
        async_scheduling=seed % 4 != 2,
    )
    with engine(target, spec, [rng.randint(1, 3), 5], **options) as llm:
        core, live, checked, hits = llm.llm_engine, {}, 0, 0
        pool = core.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        free_blocks, sent = pool.get_num_free_blocks(), 0
        drafter, worker, rides, ridden = good_drafter_logits(zoo, family), worker_of(llm), 0, 0

        def wants_more():  # When the cache runs out is chance, and differs between devices.
            return sent < (50 if preemptions(llm) and (hits or family not in HYBRIDS) else 200)

        while wants_more() or core.has_unfinished_requests():
            pressure = 0.4 if sent < 60 else 0.8
            needs_a_hit = family in HYBRIDS and sent >= 30 and not hits  # So they come singly.
            while wants_more() and not (needs_a_hit and live) and rng.random() < pressure:
                sent += 1
                name, prompt = f"r{sent}", random_prompt(rng, MAX_LEN - 1)
                if rng.random() < pressure and not needs_a_hit:  # It will soon want another block.
                    prompt = prompt[:nearly_full] + [1] * (nearly_full - len(prompt))
                elif family in HYBRIDS:  # In so small a cache, a snapshot does not last long.
                    prompt = [2] * BLOCK + prompt[:9]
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
                    checked, hits = checked + 1, hits + bool(result.num_cached_tokens)
            if rides < (rides := stats_of(llm)["prefill_replays"]):
                for name, (text, drafts) in read_rows(worker).items():
                    del drafts[max(0, MAX_LEN - len(text)) :]
                    if drafts:
                        assert_drafts_are_drawn(
                            text, drafts, drafter, worker.runner.requests[name].sampling_params
                        )
                        ridden += 1
        for _ in range(3):  # The step in flight, and the notice of the last finished requests.
            core.engine_core.get_output()
        assert not live and checked > 30 and ridden > 0
        assert hits > 0 or family not in HYBRIDS
        assert pool.get_num_free_blocks() == free_blocks
        assert not worker_of(llm).runner.requests
        assert counters(llm)[1][0] > 0
        assert preemptions(llm) > 0


def test_every_field_that_is_not_a_switch_has_extreme_values():
    fields, defaults = SAMPLER_FIELDS | ENGINE_FIELDS, SamplingParams()
    switches = {name for name in fields if isinstance(getattr(defaults, name), bool)}
    assert fields - switches - {"output_kind", "output_text_buffer_length"} == set(EXTREMES)


def assert_allowed(sample, params):
    tokens, grammar = list(sample.token_ids), params.structured_outputs
    if sample.finish_reason == "error":  # The other options have left a grammar no token.
        assert grammar and (params.allowed_token_ids or params.bad_words)
        tokens.pop()
    assert set(tokens) <= set(params.allowed_token_ids or range(VOCAB))
    text = TOKENIZER.decode(tokens, skip_special_tokens=False)
    assert not [word for word in params.bad_words if word in text]
    if grammar and sample.finish_reason == "stop" and sample.stop_reason is None:
        assert re.fullmatch(grammar.regex, text.removesuffix("<end>"))


def test_extreme_values_get_a_refusal_or_allowed_tokens_and_harm_nobody(zoo):
    """Each value alone, then with a short list of allowed tokens, then beside two others."""
    rng, target = random.Random(0), zoo.with_larger_tokenizer(zoo.target())
    pairs = [(name, value) for name, values in EXTREMES.items() for value in values]
    cases = [
        dict([*first, pair]) for pair in pairs for first in ([], [("allowed_token_ids", [9, 64])])
    ]
    cases += [dict(rng.sample(pairs, 3)) for _ in range(300)]
    options, live, served = dict(max_num_seqs=32, max_model_len=12), {}, 0
    with engine(target, drafted_by(zoo.noisy(), 2), [32], **options) as llm:
        for number, case in enumerate(cases):
            if number % 20 == 0:
                params = SamplingParams(**random_options(rng) | {"max_tokens": 8, "min_tokens": 0})
                live[f"plain-{number}"] = params
                llm.llm_engine.add_request(f"plain-{number}", PROMPT, params.clone())
            try:
                params = SamplingParams(**{"max_tokens": 5} | copy.deepcopy(case))
                llm.llm_engine.add_request(str(number), PROMPT, params.clone())
            except VLLMValidationError:  # which a server answers with 400
                continue
            MsgpackEncoder().encode(params)  # as a server sends it to the engine
            live[str(number)] = params
        while llm.llm_engine.has_unfinished_requests():
            for result in (each for each in llm.llm_engine.step() if each.finished):
                params, served = live.pop(result.request_id), served + 1
                for sample in result.outputs:
                    assert_allowed(sample, params)
                if result.request_id.startswith("plain"):
                    assert_sampled(target, [1, 2, 3], list(result.outputs[0].token_ids), params)
    assert not live and 200 < served < len(cases) - 200
