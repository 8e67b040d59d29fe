"""A sliding window frees its blocks, so a text may be several times as long as the cache."""

from functools import partial

import pytest
import torch
from vllm import SamplingParams

from tests.helpers.disaggregated import (
    assert_blocks_return,
    assert_load_fails,
    assert_only_replays,
    disaggregate,
    side,
)
from tests.helpers.drafts import assert_best_drafts, forced_acceptance, watch_drafts
from tests.helpers.engine import (
    BLOCK,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    prompts_of,
    run,
    stats_of,
    with_good_drafter,
    worker_of,
)
from tests.helpers.models import block_heads, heads
from tests.helpers.oracle import assert_sampled
from tests.helpers.steps import assert_acceptance_is_due

K, WINDOW, LONG = 3, BLOCK + 1, 16 * BLOCK
SIZES = dict(sliding_window=WINDOW, max_position_embeddings=LONG)
LIMITS = dict(max_model_len=LONG, max_num_batched_tokens=BLOCK // 2, max_num_seqs=2)


def windows_of(llm):
    return [group.window for group in worker_of(llm).cache.groupings]


def poison_freed_blocks(llm):
    """Before each step, fill every block that nobody holds or can find again with NaN.

    Ascend's attention reads past a request's keys, so a block is cleaned once it is in use again.
    """
    scheduler, lanes = llm.llm_engine.engine_core.engine_core.scheduler, worker_of(llm).cache.lanes
    blocks, schedule = scheduler.kv_cache_manager.block_pool.blocks[1:], scheduler.schedule
    poisoned, ever = set(), set()

    def schedule_and_poison(*args, **kwargs):
        output = schedule(*args, **kwargs)
        free = {x.block_id for x in blocks if not x.ref_cnt and x.block_hash is None}
        with torch.inference_mode():
            for lane in lanes:
                lane[sorted(free)], lane[sorted(poisoned - free)] = torch.nan, 0
        ever.update(free - poisoned if poisoned else ())
        poisoned.clear()
        poisoned.update(free)
        return output

    scheduler.schedule = schedule_and_poison
    return ever


def test_a_text_several_times_as_long_as_the_cache(zoo):
    target, spec = with_good_drafter(zoo, "mistral", K, **SIZES)
    prompts, blocks = prompts_of(LONG - 2 * BLOCK - 5), 5
    with engine(target, spec, [2], num_gpu_blocks_override=blocks, **LIMITS) as llm:
        assert windows_of(llm) == [WINDOW]
        assert_greedy(target, prompts, generate(llm, prompts, greedy(BLOCK + 20)))
        assert sum(step.accepted for step in llm.steps) > 10
        assert_acceptance_is_due(llm.steps[-12:], good_drafter_logits(zoo, "mistral", **SIZES))
        stats = stats_of(llm)
    assert stats["replays"] == stats["decode_steps"] > 0


@pytest.mark.parametrize("overlap", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["gemma3", pytest.param("mistral", marks=pytest.mark.slow)])
def test_a_nan_in_a_freed_block_harms_nobody(zoo, family, overlap):
    target, spec = with_good_drafter(zoo, family, K, **SIZES)
    prompts = prompts_of(4 * BLOCK - 9, 3 * BLOCK + 1)
    sampled = SamplingParams(temperature=1.0, seed=1, max_tokens=24, ignore_eos=True)
    options = dict(LIMITS, enable_prefix_caching=False, async_scheduling=overlap)
    with engine(target, spec, [2, 8], num_gpu_blocks_override=40, **options) as llm:
        freed = poison_freed_blocks(llm)
        outputs = generate(llm, prompts, [greedy(24), sampled])
        assert freed and WINDOW in windows_of(llm)
        assert sum(step.accepted for step in llm.steps) > 5
    assert_greedy(target, prompts[:1], outputs[:1])
    assert_sampled(target, prompts[1], outputs[1], sampled)


def test_prefix_hits_and_preemption(zoo):
    """Gemma3's other layers keep every block, and two such texts outgrow the cache."""
    target, spec = with_good_drafter(zoo, "gemma3", K, **SIZES)
    prompts = prompts_of(2 * BLOCK - 12, 2 * BLOCK - 14)
    options = dict(LIMITS, max_model_len=6 * BLOCK, num_gpu_blocks_override=12)
    with engine(target, spec, [2], **options) as llm:
        assert set(windows_of(llm)) == {None, WINDOW}
        outputs = generate(llm, prompts, greedy(2 * BLOCK + 24))
        (preemptions,) = (m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
        assert preemptions
        assert_greedy(target, prompts, outputs)

        (first,) = prompts_of(3 * BLOCK + 7, seed=1)
        generate(llm, [first], greedy(1))
        (again,) = run(llm, [[*first, 1, 2]], greedy(8))
        assert again.num_cached_tokens == 3 * BLOCK
        assert_greedy(target, [[*first, 1, 2]], [list(again.outputs[0].token_ids)])


def test_the_draft_window_frees_an_eagle3_heads_blocks(zoo):
    sizes = heads.SHAPE | dict(num_hidden_layers=4, max_position_embeddings=LONG)
    target = zoo.target("qwen3", **sizes)
    head = heads.specforge(zoo, target, max_position_embeddings=WINDOW)
    spec, head.module.window = drafted_by(head, K, "eagle3", **forced_acceptance(K)), WINDOW
    with engine(target, spec, [2], enable_prefix_caching=False, **LIMITS) as llm:
        assert windows_of(llm)[-1] == WINDOW
        freed = poison_freed_blocks(llm)
        histories = watch_drafts(llm, prompts_of(4 * BLOCK - 9), greedy(20))
    assert freed
    assert_best_drafts(histories, partial(head.module.drafts, target.module), K)


def test_a_heads_window_frees_its_blocks(zoo):
    # Groups share memory only between pages of one shape, as a published head and its target have.
    sizes = block_heads.SHAPE | dict(num_hidden_layers=3, max_position_embeddings=LONG)
    target = zoo.target("qwen3", **sizes)
    layers = dict(layer_types=[block_heads.SLIDING] * 2, causal=(True, True))
    head = block_heads.z_lab(zoo, target, changes={"max_position_embeddings": LONG}, **layers)
    spec = drafted_by(head, K, "dflash", **forced_acceptance(K))
    with engine(target, spec, [2], enable_prefix_caching=False, **LIMITS) as llm:
        assert windows_of(llm)[-1] == block_heads.WINDOW
        freed = poison_freed_blocks(llm)
        histories = watch_drafts(llm, prompts_of(4 * BLOCK - 9), greedy(20))
    assert freed
    assert_best_drafts(histories, partial(head.module.drafts, target.module), K)


@pytest.mark.parametrize("family", ["gemma3", pytest.param("mistral", marks=pytest.mark.slow)])
def test_across_a_connector(zoo, family):
    """Prompts end on and beside a block's edge, and so do their windows."""
    target, spec = with_good_drafter(zoo, family, K, **SIZES)
    prompts = prompts_of(9, *(4 * BLOCK + n for n in (-1, 0, 1, 2)))
    options = dict(
        LIMITS, batch_sizes=[2], num_gpu_blocks_override=6 if family == "mistral" else 60
    )
    with (
        side(target, spec, "kv_producer", **options) as prefiller,
        side(target, spec, "kv_consumer", **options) as decoder,
    ):
        assert WINDOW in windows_of(decoder.llm)
        for prompt in (*prompts, prompts[-1] + prompts[1]):  # The last begins with a prefix hit.
            assert_greedy(target, [prompt], disaggregate(prefiller, decoder, [prompt], [greedy(8)]))
        assert_only_replays(stats_of(decoder.llm))
        assert_acceptance_is_due(decoder.llm.steps, good_drafter_logits(zoo, family, **SIZES))
        assert_blocks_return(prefiller, decoder)
        prompt, other = prompts_of(3 * BLOCK, 3 * BLOCK, seed=5)
        assert_load_fails(prefiller, decoder, target, prompt, prefiller.prefill(other))
