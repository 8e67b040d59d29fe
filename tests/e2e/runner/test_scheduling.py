"""Length limits, prefills shaped like decodes, prefix hits, preemption and overlap."""

from functools import partial

import pytest
import torch

from tests.helpers.copies import longest_match
from tests.helpers.drafts import assert_best_drafts, submit, watch_drafts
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
    greedy,
    prompts_of,
    run,
    stats_of,
    with_good_drafter,
    worker_of,
)
from tests.helpers.models import heads
from tests.helpers.traffic import Traffic

K = 5


@pytest.fixture(scope="class", params=["sync", "async"])
def llm(zoo, request):
    """The target drafts for itself, so any fault in the draft's cache costs a draft."""
    options = dict(max_model_len=256, max_num_batched_tokens=64)
    overlap = request.param == "async"
    with engine(
        zoo.target(), drafted_by(zoo.target(), K), async_scheduling=overlap, **options
    ) as llm:
        yield llm


class TestWithAPerfectDraft:
    def test_requests_end_exactly_at_the_length_limit(self, zoo, llm):
        for room in range(1, K + 3):
            prompts = [prompts_of(256)[0][:-room], *prompts_of(4, seed=room)]
            outputs = generate(llm, prompts, [greedy(100), greedy(14)])
            assert [len(output) for output in outputs] == [room, 14]
            assert_greedy(zoo.target(), prompts, outputs)
        assert_all_accepted(llm)

    def test_prompts_and_last_chunks_as_short_as_a_decode(self, zoo, llm):
        for length in range(1, K + 3):
            for prompts in (prompts_of(length, length), prompts_of(64 + length, seed=length)):
                assert_greedy(zoo.target(), prompts, generate(llm, prompts, greedy(8)))
        assert_all_accepted(llm)

    def test_a_prefix_hit_beside_a_running_decode(self, zoo, llm):
        """The scheduler then gives the new request drafts that nobody has made."""
        prompts = prompts_of(BLOCK + 1, seed=99)
        generate(llm, prompts, greedy(2))
        submit(llm, [1, 2, 3], greedy(40))
        for _ in range(3):
            llm.llm_engine.step()
        submit(llm, prompts[0], greedy(9))
        finished = []
        while llm.llm_engine.has_unfinished_requests():
            finished += [output for output in llm.llm_engine.step() if output.finished]
        assert finished[0].num_cached_tokens == BLOCK
        assert_greedy(zoo.target(), prompts, [list(finished[0].outputs[0].token_ids)])
        assert_all_accepted(llm)


def test_warm_drafts_equal_cold_drafts(zoo):
    """A head's cache depends on the token after a block too."""
    target = zoo.target()
    head, (text,) = heads.original_eagle(zoo, target), prompts_of(2 * BLOCK + 1)
    prompts = [text[: blocks * BLOCK + extra] for blocks in (1, 2) for extra in (-1, 0, 1)]
    prompts += [[*text[:BLOCK], (text[BLOCK] + 1) % 256, 7, 8]]
    with engine(target, drafted_by(head, 3, "eagle"), batch_sizes=[1], **NO_LOOKUP) as llm:
        for prompt in prompts:
            llm.reset_prefix_cache()
            cold = watch_drafts(llm, [prompt], greedy(4))
            llm.reset_prefix_cache()
            generate(llm, [text], greedy(1))
            warm = watch_drafts(llm, [prompt], greedy(4))
            if EXACT:
                assert warm == cold
            else:  # A prefix hit changes the shapes of the prefill, and so its rounding.
                assert_best_drafts(cold + warm, partial(head.module.drafts, target.module), 3)
            assert_greedy(target, [prompt], [warm[0][-1][0][len(prompt) :]])
        assert run(llm, [text], greedy(1))[0].num_cached_tokens == 2 * BLOCK


def test_a_steady_step_is_one_replay_and_reads_nothing(zoo, monkeypatch):
    target, prompts = zoo.target(), prompts_of(BLOCK - 20, 5)
    with engine(target, drafted_by(zoo.noisy(), 3), async_scheduling=True) as llm:
        traffic = Traffic(worker_of(llm), monkeypatch)
        assert_greedy(target, prompts, generate(llm, prompts, greedy(60)))
    steady = traffic.steps[1:]
    assert len(steady) > 15
    assert {step.replays for step in steady} == {1}
    assert {len(step.copies) for step in steady} == {1, 2}  # the second for a new block's id
    assert max(size for step in steady for size in step.copies) <= 64
    assert not [read for step in steady for read in step.reads]
    assert all(step.launched_ahead for step in steady)
    assert {count for step in steady for count in step.accepted or ()} == {0, 1, 2, 3}


def test_the_traffic_counter_sees_a_blocking_read(zoo, monkeypatch):
    with engine(zoo.target(), batch_sizes=[1], async_scheduling=False) as llm:
        runner = worker_of(llm).runner
        launch = runner.launch
        runner.launch = lambda *args: runner.step.rows.computed.tolist() and launch(*args)
        traffic = Traffic(worker_of(llm), monkeypatch)
        generate(llm, prompts_of(3), greedy(3))
    assert traffic.steps[1].reads and not traffic.steps[1].launched_ahead


def test_a_large_k_keeps_overlap(zoo):
    target, prompts = zoo.target(), prompts_of(3)
    with engine(target, drafted_by(target, 14), batch_sizes=[1]) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        assert_greedy(target, prompts, generate(llm, prompts, greedy(35)))
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]
        assert_all_accepted(llm)


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_nan_in_one_request_spares_its_neighbours_and_its_heirs(zoo, family):
    (target, spec), poison = with_good_drafter(zoo, family, 3), 257
    sampled = greedy(12, logprobs=1, temperature=1.0, top_p=0.9, top_k=9)
    options = dict(num_gpu_blocks_override=5, max_model_len=BLOCK, enable_prefix_caching=False)
    with engine(target, spec, batch_sizes=[4], **options) as llm:
        step = worker_of(llm).runner.step
        for model in (step.target.model, step.proposer.model):
            model.model.embed_tokens.weight.data[poison] = torch.nan
        prompts = prompts_of(3, 4)
        banned = greedy(12, logit_bias={poison: -100.0})
        for params in (sampled, greedy(12)):
            outputs = generate(llm, [*prompts, [poison] * 14], [banned, banned, params])
            assert_greedy(target, prompts, outputs[:2])
        heirs = prompts_of(2, 2, 2, 2, seed=1)
        assert_greedy(target, heirs, generate(llm, heirs, banned))


def test_ngram_drafts(zoo):
    def lookups(history, back=0):
        for text, _ in history:
            _, back = longest_match(text, (2, 3, 4), back)
            yield (text[-back:] * 3)[:3] if back else []

    spec = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=2, prompt_lookup_max=4)
    prompts = [[1], [5, 6, 7, 5, 6, 8, 5], prompts_of(40)[0]]
    with engine(zoo.target(), spec, batch_sizes=[4], async_scheduling=False) as llm:
        histories = watch_drafts(llm, prompts, greedy(40, allowed_token_ids=[5, 6, 7]))
        verified, accepted = counters(llm)
        assert_greedy(zoo.target(), prompts, generate(llm, prompts, greedy(30)))
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]
    states = [state for history in histories for state in history]
    assert [drafts for _, drafts in states] == [x for each in histories for x in lookups(each)]
    assert {len(drafts) for _, drafts in states} == {0, 3}
    assert 0 < accepted[2] < verified[2]


def test_near_zero_acceptance_is_reported_once(zoo, plugin_log):
    spec = drafted_by(zoo.target(seed=9), 1)
    with engine(zoo.target(), spec, batch_sizes=[32], max_num_seqs=32) as llm:
        generate(llm, prompts_of(*[3] * 32), greedy(30))
        assert stats_of(llm)["copied"] > 30  # which must not hide it
    assert len({record for record in plugin_log.records if "Likely causes" in record.msg}) == 1
