"""What must be cut or joined to cross a connector: recurrent state, and heads of other ranks."""

from functools import partial

import pytest

from tests.helpers.disaggregated import (
    MOONCAKE,
    assert_blocks_return,
    assert_load_fails,
    assert_only_replays,
    disaggregate,
    drafts_after_transfer,
    side,
)
from tests.helpers.drafts import assert_best_drafts
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    NO_LOOKUP,
    assert_greedy,
    drafted_by,
    greedy,
    prompts_of,
    stats_of,
)
from tests.helpers.models import heads
from tests.helpers.models.hybrid import LARGE_STATE, hybrid_with_mtp

slow = pytest.mark.slow
on_mooncake = pytest.mark.skipif(not MOONCAKE, reason="NIXL needs equal sizes")
pytestmark = [] if DEVICE == "cpu" else [slow]
LENGTHS = 2, BLOCK, BLOCK + 1, BLOCK + 2, 2 * BLOCK + 9


def mtp(k):
    return {"method": "mtp", "num_speculative_tokens": k}


def assert_served(prefiller, decoder, target, head, seed=0):
    prompts, before = prompts_of(*LENGTHS, seed=seed), stats_of(decoder.llm)
    outputs = disaggregate(prefiller, decoder, prompts, [greedy(8)] * len(prompts))
    assert_greedy(target, prompts, outputs)
    assert_only_replays(stats_of(decoder.llm), before)
    states = drafts_after_transfer(prefiller, decoder, target, *prompts_of(BLOCK + 1, seed=9))
    assert_best_drafts([states], partial(head.drafts, target.module), 3)


class TestHybridPair:
    @pytest.fixture(scope="class", params=[True, pytest.param(False, marks=slow)])
    def pair(self, request, zoo):
        target, head = hybrid_with_mtp(zoo, "qwen3_5", **LARGE_STATE)
        options = {"enable_prefix_caching": request.param, **NO_LOOKUP}
        with (
            side(target, mtp(1), "kv_producer", enforce_eager=True, **options) as prefiller,
            side(target, mtp(3), "kv_consumer", **options) as decoder,
        ):
            yield prefiller, decoder, target, head

    def test_the_decoder_goes_on_from_the_prefillers_state(self, pair):
        assert_served(*pair)

    def test_prompts_that_both_sides_have_cached(self, pair):
        prefiller, decoder, target, _ = pair
        for prompt in prompts_of(1, BLOCK + 1, BLOCK + 5, seed=1):
            outputs = disaggregate(prefiller, decoder, [prompt] * 2, [greedy(4)] * 2)
            outputs.append(list(decoder.decode([*prompt, 3, 4], None).token_ids))
            assert_greedy(target, [prompt, prompt, [*prompt, 3, 4]], outputs)
        caches = prefiller.scheduler.cache_config.enable_prefix_caching
        assert list(prefiller.results.values())[-1].num_cached_tokens == BLOCK * caches

    def test_the_state_of_a_longer_prompt_is_not_taken(self, pair):
        """Its keys would do, and their marks too."""
        prefiller, decoder, target, _ = pair
        (text,) = prompts_of(BLOCK + 9, seed=2)
        transfer = prefiller.prefill(text)
        if not MOONCAKE:
            transfer["remote_num_tokens"] -= 3
        assert_load_fails(prefiller, decoder, target, text[:-3], transfer)

    @pytest.mark.skipif(MOONCAKE, reason="its decoder always loads the whole prompt")
    def test_nor_is_that_of_a_shorter_one(self, pair):
        prefiller, decoder, target, _ = pair
        (text,) = prompts_of(BLOCK + 9, seed=3)
        output = decoder.decode(text, prefiller.prefill(text[:-3]), prefiller)
        assert_greedy(target, [text], [list(output.token_ids)])
        assert_blocks_return(prefiller, decoder)


@on_mooncake
@pytest.mark.parametrize("kind", ["gqa", "mla-with-a-gqa-head", "hybrid"])
def test_a_decoder_joins_the_heads_of_two_ranks(zoo, kind, monkeypatch):
    monkeypatch.setitem(heads.SHAPE, "num_key_value_heads", 1 if kind == "gqa" else 2)
    if kind == "hybrid":
        (target, module), spec = hybrid_with_mtp(zoo, "qwen3_5", **LARGE_STATE), mtp(3)
    else:
        target = zoo.target("qwen3" if kind == "gqa" else "kimi_k25", num_hidden_layers=4)
        head = heads.specforge(zoo, target)
        module, spec = head.module, drafted_by(head, 3, "eagle3")
    wide = {"tensor_parallel_size": 2, "enforce_eager": True}
    with (
        side(target, spec, "kv_both", **wide) as prefiller,
        side(target, spec, "kv_both") as decoder,
    ):
        assert_served(prefiller, decoder, target, module)
        for prompt in prompts_of(9, 9, seed=4):  # The other way round, a rank would get too many.
            output = prefiller.decode(prompt, decoder.prefill(prompt), decoder)
            assert (list(output.token_ids), output.finish_reason) == ([], "error")
