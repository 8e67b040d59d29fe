"""Eagle heads in every format, and MTP modules, draft what a cache-free reference drafts."""

from functools import partial

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.helpers.drafts import (
    assert_best_drafts,
    assert_drafts_match,
    forced_acceptance,
    watch_drafts,
)
from tests.helpers.engine import (
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    stats_of,
    worker_of,
)
from tests.helpers.models import heads

# The 70-token prompt takes two chunks.
PROMPTS = prompts_of(2, 11, 70)
HEADS = {
    "eagle": ("eagle", "llama", 2, heads.original_eagle),
    "eagle-no-bias": ("eagle", "llama", 2, partial(heads.original_eagle, bias=False)),
    "eagle-qwen2": ("eagle", "qwen2", 2, heads.original_eagle_for_qwen2),
    "eagle3": ("eagle3", "llama", 8, heads.original_eagle3),
    # A head may inherit a partial rope from its target's config. SpecForge's model ignores it.
    "specforge": ("eagle3", "qwen3_moe", 4, partial(heads.specforge, partial_rotary_factor=0.25)),
    "speculators": ("eagle3", "qwen3", 4, heads.speculators),
}


@pytest.mark.parametrize("name", HEADS)
def test_head_drafts(zoo, name):
    method, family, depth, make_head = HEADS[name]
    target = zoo.target(family, num_hidden_layers=depth)
    head = make_head(zoo, target)
    spec = drafted_by(head, 3, method, **forced_acceptance(3))
    with engine(target, spec, batch_sizes=[4], max_num_batched_tokens=64) as llm:
        histories = watch_drafts(llm, PROMPTS, greedy(20))
    assert_drafts_match(histories, partial(head.module.drafts, target.module), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scaling", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}]
)
def test_speculators_trains_a_partial_rope_only_if_it_is_scaled(zoo, monkeypatch, scaling):
    """It takes transformers' table, and rotates as many channels as that table has."""

    def rotate(query, key, cos, sin):
        width = cos.shape[-1]
        turned = rotate_all(query[..., :width], key[..., :width], cos, sin)
        pairs = zip(turned, (query, key), strict=True)
        return [torch.cat([part, whole[..., width:]], -1) for part, whole in pairs]

    rotate_all = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    rope = scaling | {"rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    monkeypatch.setitem(heads.SHAPE, "rope_parameters", rope)
    target = zoo.target("qwen3", num_hidden_layers=4)
    head = heads.speculators(zoo, target)
    with engine(target, drafted_by(head, 3, "eagle3"), [4]) as llm:
        histories = watch_drafts(llm, PROMPTS[:2], greedy(8))
    assert_best_drafts(histories, partial(head.module.drafts, target.module), 3)


def test_the_half_precision_margin_shows_a_head_that_lost_its_bias(zoo):
    target = zoo.target(num_hidden_layers=2)
    head = heads.original_eagle(zoo, target)
    reference, spec = partial(head.module.drafts, target.module), drafted_by(head, 3, "eagle")
    with engine(target, spec, [4], dtype="bfloat16", enable_prefix_caching=False) as llm:
        assert_best_drafts(watch_drafts(llm, PROMPTS, greedy(8)), reference, 3, exact=False)
        worker_of(llm).runner.step.proposer.model.model.fc.bias.data.zero_()
        histories = watch_drafts(llm, PROMPTS, greedy(12))
    with pytest.raises(AssertionError, match="below the best"):
        assert_best_drafts(histories, reference, 3, exact=False)


@pytest.mark.parametrize(("family", "k"), [("deepseek", 3), ("glm4_moe", 2)])
def test_mtp_drafts(zoo, family, k):
    target, mtp = zoo.with_mtp(family)
    spec = {"method": "mtp", "num_speculative_tokens": k, **forced_acceptance(k)}
    with engine(target, spec, batch_sizes=[4], max_num_batched_tokens=48) as llm:
        histories = watch_drafts(llm, PROMPTS, greedy(20))
    assert_drafts_match(histories, partial(mtp.drafts, target.module), k)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(("name", "k"), [("eagle", 15), ("specforge", 1)])
def test_heads_leave_the_text_unchanged(zoo, name, k, eager):
    method, family, depth, make_head = HEADS[name]
    target = zoo.target(family, num_hidden_layers=depth)
    spec = drafted_by(make_head(zoo, target), k, method)
    with engine(target, spec, batch_sizes=[1, 2], enforce_eager=eager) as llm:
        for size in (1, 2, 3):
            assert_greedy(target, PROMPTS[:size], generate(llm, PROMPTS[:size], greedy(5)))
        assert (stats_of(llm)["replays"] == 0) == eager
