"""Each vision family gives transformers' tokens and a cache-free drafter's drafts."""

from functools import partial

import pytest

from tests.helpers.drafts import assert_best_drafts, read_rows
from tests.helpers.engine import BLOCK, NO_LOOKUP
from tests.helpers.models.seeing import FAMILIES, SPECIAL, Looking, picture, seeing
from tests.helpers.pictures import assert_sees, drafter_of, seeing_engine, text_only

slow = partial(pytest.param, marks=pytest.mark.slow)
TP = dict(tensor_parallel_size=2)


def mixed_requests(target):
    """Chunks of 64 tokens cut the third's large picture, and text follows in chunks of its own."""
    return [
        Looking(target, "Only text."),
        Looking(target, "#What?", [picture(0)]),
        Looking(target, f"Look: # and #{'ab' * 40}", [picture(1, 2, 5), picture(2, 9, 8)]),
        Looking(target, "x" * 70 + "#", [picture(3)]),
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(slow(x, {}) if "moe" in x else (x, {}) for x in FAMILIES),
        slow("llava", {}),
        slow("qwen3_5", TP),
        slow("qwen3_vl", dict(TP, mm_encoder_tp_mode="data")),
        slow("kimi_k25", dict(TP, mm_encoder_tp_mode="data")),
        slow("gemma3", TP),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_text_and_pictures_in_one_batch(zoo, family, options):
    target = seeing(zoo, family)
    (spec, drafts_of), requests = drafter_of(zoo, target), mixed_requests(target)
    with seeing_engine(target, spec, **options) as llm:
        assert_sees(llm, requests)

        # The same tokens stand for another picture, and blocks end inside it.
        text = "y" * (BLOCK - 5) + "#" + "z" * BLOCK
        one, other = (Looking(target, text, [picture(seed)]) for seed in (4, 5))
        assert one.prompt == other.prompt
        cached = [assert_sees(llm, [each], 3)[0].num_cached_tokens for each in (one, other, one)]
        assert cached[1] < BLOCK < cached[2]

        for each in () if options else requests[1:3]:
            llm.reset_prefix_cache()
            llm.llm_engine.add_request("drafted", each.request, text_only(5))
            states = []
            while llm.llm_engine.has_unfinished_requests():
                llm.llm_engine.step()
                states += llm.collective_rpc(read_rows)[0].values()
            assert_best_drafts([states], drafts_of(each), 2)


def test_a_cached_prefix_may_end_inside_a_picture_that_is_seen_whole(zoo):
    target = seeing(zoo, "gemma3")
    first, second = (Looking(target, "y" * (BLOCK - 9) + "#" + x, [picture(1)]) for x in "ab")
    with seeing_engine(target) as llm:
        assert_sees(llm, [first])
        assert assert_sees(llm, [second])[0].num_cached_tokens == BLOCK


@pytest.mark.parametrize("family", ["qwen3_5", slow("qwen3_vl")])
def test_video_and_preemption(zoo, family):
    target, frames = seeing(zoo, family), [picture(seed, 3, 2) for seed in range(4)]
    requests = [Looking(target, "@ and #?", [picture(9)], frames)]
    size = BLOCK - 20  # Each soon needs a second block.
    requests += [Looking(target, str(n) * size + "#", [picture(n)]) for n in range(3)]
    few_blocks = dict(
        num_gpu_blocks_override=7, max_model_len=BLOCK + 64, enable_prefix_caching=False
    )
    with seeing_engine(target, drafter_of(zoo, target)[0], **few_blocks, **NO_LOOKUP) as llm:
        assert_sees(llm, requests, 14)
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")


def test_lookup_copies_text_but_no_placeholder(zoo):
    target = seeing(zoo, "qwen3_vl")
    spec = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    (a,), copied = target.processor.tokenizer.encode("a"), {}
    with seeing_engine(target, spec) as llm:
        for text in ("ax#b", "axyz#b"):
            request = Looking(target, text, [picture(0)]).request
            llm.llm_engine.add_request(text, request, text_only(9, allowed_token_ids=[a]))
            while not (rows := llm.collective_rpc(read_rows)[0]):
                llm.llm_engine.engine_core.engine_core.step()
            ((_, copied[text]),) = rows.values()
            llm.llm_engine.abort_request([text])
            llm.llm_engine.engine_core.engine_core.step()
    assert not set(copied["ax#b"]) & set(SPECIAL)
    assert copied["axyz#b"] == target.processor.tokenizer.encode("xyz")
