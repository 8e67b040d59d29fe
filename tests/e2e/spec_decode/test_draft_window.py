"""A window on the drafter's attention."""

from functools import partial

import pytest

from tests.helpers.configs import configure
from tests.helpers.drafts import assert_best_drafts, forced_acceptance, watch_drafts
from tests.helpers.engine import BLOCK, drafted_by, engine, greedy, prompts_of
from tests.helpers.models import block_heads, heads
from vllm_npu_spec.decisions import Decisions

K, TRAINED = 3, 24


def window_of(size):
    return {"additional_config": {"npu_spec": {"draft_window": size}}}


@pytest.mark.parametrize(
    ("options", "window"),
    [({}, TRAINED), (window_of(40), 40), (window_of(0), None)],
    ids=["default", "set", "off"],
)
def test_a_head_attends_to_as_much_as_it_was_trained_on(zoo, options, window):
    target, prompts = zoo.target("qwen3", num_hidden_layers=4), prompts_of(9, BLOCK + 30)
    head = heads.specforge(zoo, target, max_position_embeddings=TRAINED)
    spec = drafted_by(head, K, "eagle3", **forced_acceptance(K))
    with engine(target, spec, [2], **options) as llm:
        histories = watch_drafts(llm, prompts, greedy(24))
    reference = partial(head.module.drafts, target.module)
    head.module.window = window
    assert_best_drafts(histories, reference, K)
    head.module.window = None if window else TRAINED
    with pytest.raises(AssertionError):
        assert_best_drafts(histories, reference, K)


def test_the_default_needs_a_head_that_is_shorter_than_its_target(zoo):
    def default(drafter, method, **options):
        spec = drafted_by(drafter, K, method)
        return Decisions.of(configure(target, speculative_config=spec, **options)).draft_window

    target, short = zoo.target("qwen3", num_hidden_layers=4), {"max_position_embeddings": 64}
    assert default(block_heads.z_lab(zoo, target, changes=short), "dflash") == 64
    assert default(heads.specforge(zoo, target, **short), "eagle3", max_model_len=64) is None
    assert default(heads.specforge(zoo, target), "eagle3") is None
    assert default(zoo.target("qwen3", **short), "draft_model") is None
    with pytest.raises(ValueError, match=r"draft_window is 3\. Give at least 16, or 0"):
        default(target, "draft_model", **window_of(3))
