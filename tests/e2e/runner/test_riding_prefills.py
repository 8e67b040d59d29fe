"""Short prefills ride in a replay beside the decodes, and unread drafts are not made."""

import random
from functools import partial

import pytest
from vllm import SamplingParams

from tests.helpers.configs import configure
from tests.helpers.drafts import (
    assert_best_drafts,
    assert_drafts_are_drawn,
    submit,
    watch_drafts,
)
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    assert_all_accepted,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_along,
    prompts_of,
    run,
    stats_of,
)
from tests.helpers.forwards import count_forwards
from tests.helpers.models import heads
from tests.helpers.oracle import assert_sampled
from vllm_npu_spec.adapter.graph_sizes import captured_batch_sizes
from vllm_npu_spec.runner import planner

ROOMY = dict(batch_sizes=[16], max_num_seqs=16)


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_a_heads_drafts_after_a_ride_greedy_and_sampled(zoo, method):
    """Prompts that end at each place of a slot, and one in two chunks. A head's vocabulary too."""
    if method == "mtp":
        (target, head), spec = (
            zoo.with_mtp("deepseek"),
            dict(method="mtp", num_speculative_tokens=3),
        )
    else:
        target = zoo.target(num_hidden_layers=4)
        checkpoint = heads.specforge(zoo, target)
        head, spec = checkpoint.module, drafted_by(checkpoint, 3, "eagle3")
    reference = partial(head.drafts, target.module)
    sampled = SamplingParams(temperature=1.3, top_p=0.9, seed=5, max_tokens=4, ignore_eos=True)
    with engine(target, spec, **ROOMY, max_num_batched_tokens=64) as llm:
        for prompts in (prompts_of(2, 3, 4, 5, 14), prompts_of(75, seed=1)):
            histories = watch_drafts(llm, prompts, greedy(4))
            texts = [history[-1][0] for history in histories]
            outputs = [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]
            assert_greedy(target, prompts, outputs)
            states = [[state for state in history if state[1]] for history in histories]
            assert_best_drafts(states, reference, 3)
        (history,) = watch_drafts(llm, prompts_of(9, seed=2), sampled)
        stats = stats_of(llm)
    assert stats["prefill_replays"] == stats["prefill_steps"] == 4
    assert any(drafts != reference(text, 3) for text, drafts in history)
    for text, drafts in history:
        assert_drafts_are_drawn(text, drafts, partial(logits_along, reference), sampled)


def test_sampled_drafts_of_a_target_for_itself_are_accepted(zoo):
    """Its argmax would be right about one time in three."""
    target, prompts = zoo.target(), prompts_of(3, 9, 20)
    spec = drafted_by(target, 3, draft_sample_method="probabilistic")
    params = SamplingParams(temperature=1.5, top_k=20, seed=1, max_tokens=40, ignore_eos=True)
    with engine(target, spec, **ROOMY) as llm:
        for prompt, output in zip(prompts, generate(llm, prompts, params), strict=True):
            assert_sampled(target, prompt, output, params)
        verified, accepted = counters(llm)
    assert sum(accepted) > 0.85 * sum(verified) > 0


def test_what_rides_and_what_stays_eager(zoo, monkeypatch):
    target = zoo.target()
    with engine(target, drafted_by(target, 3), **ROOMY, max_num_batched_tokens=100) as llm:
        calls = count_forwards(llm)

        def counts(prompt, params):
            """Steps with a prefill, those of them that replayed, and eager draft passes."""
            before, passes = stats_of(llm), calls["draft"]
            assert_greedy(target, [prompt], generate(llm, [prompt], params))
            stats = stats_of(llm)
            assert stats["replays"] == stats["decode_steps"]
            steps = [stats[key] - before[key] for key in ("prefill_steps", "prefill_replays")]
            return *steps, calls["draft"] - passes

        fits, too_long, chunked, unread, scored, costly = prompts_of(64, 65, 270, 70, 5, 30)
        assert counts(fits, greedy(9)) == (1, 1, 0)
        assert counts(too_long, greedy(9)) == (1, 0, 3)
        assert counts(chunked, greedy(9)) == (3, 0, 1 + 1 + 3)
        assert counts(unread, greedy(1)) == (1, 0, 1)
        assert counts([7], greedy(9)) == (0, 0, 0)
        assert counts(chunked[: 2 * BLOCK + 1], greedy(9)) == (0, 0, 0)  # all cached but one
        assert counts(chunked[: 2 * BLOCK] + fits[:9], greedy(9)) == (1, 1, 0)
        assert counts(scored, greedy(9, prompt_logprobs=1)) == (1, 0, 3)
        assert len(run(llm, [[7]], greedy(2, prompt_logprobs=1))[0].prompt_logprobs) == 1
        monkeypatch.setattr(planner, "REREAD_TOKENS", 7 * 30 - 1)
        assert counts(costly, greedy(9)) == (1, 0, 3)
        assert_all_accepted(llm)  # So the drafter's cache is whole, whatever passes were skipped.


@pytest.mark.skipif(DEVICE == "cpu", reason="its graphs end at 8 requests")
@pytest.mark.parametrize(
    ("k", "options", "largest"),
    [
        (3, dict(max_num_seqs=256), 128),
        (0, dict(max_num_seqs=256), 512),
        (15, dict(max_num_seqs=256), 64 if "npu" in DEVICE else 128),
        (3, dict(max_num_seqs=32), 32 + 64),
        (3, dict(max_num_seqs=1), 1),
        (3, dict(max_num_seqs=32, max_cudagraph_capture_size=160), 40),
        (3, dict(max_num_seqs=32, cudagraph_capture_sizes=[4, 512]), 32),
    ],
)
def test_the_largest_graph(zoo, k, options, largest):
    spec = {"method": "ngram", "num_speculative_tokens": k} if k else None
    config = configure(zoo.target(), speculative_config=spec, **options)
    assert captured_batch_sizes(config)[-1] == largest


def test_64_clients_that_send_again_when_answered(zoo):
    """Prompts of up to 64 tokens, at the largest graph that Ascend captures by default."""
    rng, target, sent = random.Random(0), zoo.target(), {}
    spec = {"method": "ngram", "num_speculative_tokens": 3}
    options = dict(max_num_seqs=128, max_num_batched_tokens=2048)
    with engine(target, spec, batch_sizes=[128], **options) as llm:

        def send():
            (prompt,) = prompts_of(rng.randint(1, 64), seed=len(sent))
            params = SamplingParams(seed=len(sent), max_tokens=rng.randint(2, 90), ignore_eos=True)
            sent[submit(llm, prompt, params)] = prompt, params

        for _ in range(64):
            send()
        for _ in range(40):
            for result in (each for each in llm.llm_engine.step() if each.finished):
                prompt, params = sent[result.request_id]
                assert_sampled(target, prompt, list(result.outputs[0].token_ids), params)
                send()
        stats = stats_of(llm)
    steps = stats["decode_steps"] + stats["prefill_steps"]
    assert stats["prefill_replays"] > steps / 4
    assert stats["replays"] + stats["prefill_replays"] >= 0.95 * steps
