"""Prompt lookup inside each drafter."""

from functools import partial

import pytest
from vllm import SamplingParams

from tests.helpers.copies import LookupReference
from tests.helpers.drafts import (
    assert_best_drafts,
    assert_drafts_are_drawn,
    read_rows,
    submit,
    watch_drafts,
)
from tests.helpers.engine import (
    BLOCK,
    EXACT,
    NO_LOOKUP,
    assert_all_accepted,
    counters,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_along,
    logits_of,
    prompts_of,
    stats_of,
    worker_of,
)
from tests.helpers.models import block_heads, heads
from tests.helpers.models.targets import EOS
from tests.helpers.steps import assert_acceptance_is_due

K = 3
slow = pytest.mark.slow


def with_head(method, make, zoo):
    target = zoo.target("qwen3", num_hidden_layers=4)
    head = make(zoo, target)
    reference = partial(head.module.drafts, target.module)
    return target, drafted_by(head, K, method), partial(logits_along, reference)


def with_mtp(zoo):
    target, mtp = zoo.with_mtp("deepseek")
    spec = {"method": "mtp", "num_speculative_tokens": K}
    return target, spec, partial(logits_along, partial(mtp.drafts, target.module))


def with_model(zoo):
    other = zoo.target(seed=9)
    return zoo.target(), drafted_by(other, K), partial(logits_of, other.module)


DRAFTERS = {
    "eagle": partial(with_head, "eagle", heads.original_eagle),
    "eagle3": partial(with_head, "eagle3", heads.specforge),
    "mtp": with_mtp,
    "draft_model": with_model,
    "dflash": partial(with_head, "dflash", block_heads.z_lab),
    "dflash2": partial(with_head, "dflash", block_heads.z_lab_2),
    "dspark": partial(with_head, "dspark", block_heads.deepspec),
}
# With so few words a text repeats itself, but not always. One is outside the Eagle3 head's.
WORDS = [5, 6, min(set(range(EOS)) - set(heads.Eagle3(128, (), False, False).words.tolist()))]


def repeating(max_tokens, **options):
    return greedy(max_tokens, allowed_token_ids=WORDS, **options)


@pytest.mark.parametrize("name", DRAFTERS)
def test_mixed_drafts_equal_the_reference(zoo, name):
    target, spec, drafter = DRAFTERS[name](zoo)
    prompts = [WORDS * 3, *prompts_of(1, 20, 5)]
    options = [repeating(99), repeating(99, frequency_penalty=1)]
    options += [repeating(99, temperature=heat, seed=3) for heat in (1, 2)]
    reference, texts, gains, copied = LookupReference(), {}, set(), 0
    with engine(target, spec, [4], async_scheduling=False) as llm:
        for request in zip(prompts, options, strict=True):
            submit(llm, *request)
        for _ in range(16):
            llm.llm_engine.step()
            states = read_rows(worker_of(llm))
            reference.learn({request: text for request, (text, _) in states.items()})
            for (request, (text, drafts)), prompt, params in zip(
                states.items(), prompts, options, strict=True
            ):
                if request in texts:
                    before, its_drafts = texts[request]
                    gains.add(gain := len(text) - len(before))
                    copied += sum(place < gain - 1 for place in its_drafts.copied)
                texts[request] = text, drafts
                assert_drafts_are_drawn(text, drafts, drafter, params)
                picks, kind = drafts.before_lookup(), int(params.temperature > 0)
                mixed = reference.drafts(
                    request, text, len(prompt), kind, picks, drafter(text, drafts)
                )
                assert drafts == mixed or not EXACT, f"after {len(text)} tokens"
        stats = stats_of(llm)
    assert gains == {1, 2, 3, 4} and stats["copied"] == copied > 10
    assert stats["replays"] == stats["decode_steps"] > 10


@pytest.mark.skipif(not EXACT, reason="in half precision, two texts may part at a near tie")
def test_a_seed_gives_the_same_text_in_fewer_steps(zoo):
    target, spec, _ = DRAFTERS["eagle3"](zoo)
    prompts = prompts_of(4, 9, 30)
    params = [repeating(40), repeating(40, temperature=0.7, seed=1), SamplingParams(seed=2)]
    texts, steps = [], []
    for options in ({}, NO_LOOKUP):
        with engine(target, spec, [4], **options) as llm:
            texts.append(generate(llm, prompts, params))
            steps.append(counters(llm)[0][0])
            assert bool(stats_of(llm)["copied"]) == (options != NO_LOOKUP)
    assert texts[0] == texts[1] and steps[0] < 0.8 * steps[1]


def test_a_drafter_that_is_right_is_never_overruled(zoo):
    target = zoo.target()
    prompts = [prompt * 3 for prompt in prompts_of(9, 30)]  # whose matches all mislead
    with engine(target, drafted_by(target, K), [2]) as llm:
        generate(llm, prompts, greedy(60))
        assert_all_accepted(llm)
        assert worker_of(llm).runner.step.lookup.trust.weights[0].min() < 0  # There were contests.


def test_a_cached_prompt_is_searched_and_the_rows_last_owner_is_not(zoo):
    target, spec, drafter = with_model(zoo)
    (prompt,), lookup_only = prompts_of(2 * BLOCK), 1e3
    with engine(target, spec, [1], max_num_seqs=1, max_model_len=2 * BLOCK + 40) as llm:
        worker_of(llm).runner.step.lookup.trust.weights.fill_(lookup_only)
        generate(llm, [prompt], greedy(1))
        forced = greedy(2, allowed_token_ids=[prompt[8]])
        ((_, drafts), *_), *_ = watch_drafts(llm, [prompt + prompt[4:8]], forced)
        assert drafts == prompt[9:12] and drafts.copied

        unseen = [token for token in range(EOS) if token not in prompt[4:12]][:1]
        ((text, drafts), *_), *_ = watch_drafts(llm, [unseen * 12 + prompt[5:8]], forced)
        assert not drafts.copied
        assert_drafts_are_drawn(text, drafts, drafter, greedy())


def test_copies_survive_overlap_preemption_and_riding_prompts(zoo):
    target, spec, drafter = with_model(zoo)
    prompts = prompts_of(BLOCK - 9, BLOCK - 7, 6, 11)
    limits = dict(max_model_len=2 * BLOCK - 8, num_gpu_blocks_override=4, max_num_seqs=3)
    with engine(target, spec, [2, 8], **limits) as llm:
        generate(llm, prompts, repeating(24))
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
        generate(llm, prompts[3:], repeating(24))
        assert stats_of(llm)["prefill_replays"] and stats_of(llm)["copied"] > 10
        assert_acceptance_is_due(llm.steps, drafter)


@slow
def test_ranks_copy_alike(zoo):
    target = zoo.target("qwen3", num_hidden_layers=4)
    head, prompts = heads.specforge(zoo, target), [WORDS * 9, *prompts_of(20)]
    with engine(target, drafted_by(head, K, "eagle3"), [2], tensor_parallel_size=2) as llm:
        histories = watch_drafts(llm, prompts, repeating(30))
        first, second = llm.collective_rpc(weights_of)
        assert first == second and stats_of(llm)["copied"] > 10
    assert_best_drafts(histories, partial(head.module.drafts, target.module), K)


def weights_of(worker):
    return worker.runner.step.lookup.trust.weights.tolist()
