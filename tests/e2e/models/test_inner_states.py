"""Heads read transformers' hidden states, also where vLLM's class for the target returns none."""

from functools import partial

import pytest
from torch import nn

from tests.helpers.configs import configure
from tests.helpers.drafts import assert_drafts_match, forced_acceptance, watch_drafts
from tests.helpers.engine import drafted_by, engine, greedy, prompts_of, stats_of
from tests.helpers.models import block_heads, heads
from tests.helpers.models.targets import make_target
from tests.helpers.models.unlisted import unlisted

PROMPTS = prompts_of(2, 11, 70)  # The last takes two chunks.


def dspark_on_the_bare_table(zoo, target):
    """It has no embedding of its own, and takes the target's without Gemma3's scale."""
    head = block_heads.speculators(zoo, target, "dspark")
    table = target.module.get_input_embeddings().weight
    head.module.embed_tokens = nn.Embedding.from_pretrained(table)
    return head


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "depth", "method", "make_head"),
    [
        # These read the embeddings as their first state, and share the target's table.
        ("gemma3", 4, "eagle3", heads.speculators),
        ("glm4", 4, "eagle3", heads.speculators),
        ("mixtral", 4, "eagle3", heads.speculators),
        ("granite", 4, "eagle3", heads.speculators),
        ("gemma3_vision", 8, "eagle3", heads.original_eagle3),  # which names no layers
        ("gemma3", 4, "dspark", dspark_on_the_bare_table),
        ("glm4", 4, "dflash", block_heads.z_lab),
        ("mixtral", 4, "dflash", block_heads.z_lab),
    ],
)
def test_head_drafts(zoo, family, depth, method, make_head):
    changes = {"layer_types": ["sliding_attention", "full_attention"] * (depth // 2)}
    changes = changes if "gemma3" in family else {}
    target = zoo.save(make_target(family, num_hidden_layers=depth, **changes))
    head = make_head(zoo, target)
    spec = drafted_by(head, 3, method, **forced_acceptance(3))
    with engine(target, spec, batch_sizes=[4], max_num_batched_tokens=64) as llm:
        histories = watch_drafts(llm, PROMPTS, greedy(20))
        assert stats_of(llm)["replays"] > 0
    assert_drafts_match(histories, partial(head.module.drafts, target.module), 3)


@pytest.mark.parametrize(
    ("method", "make_head"), [("eagle3", heads.specforge), ("dflash", block_heads.z_lab)]
)
def test_an_unlisted_target_without_inner_states_is_refused(zoo, method, make_head):
    target = unlisted(zoo, "nemotron", num_hidden_layers=4)
    spec = drafted_by(make_head(zoo, target), 2, method)
    with pytest.raises(ValueError, match=r"inner hidden states.*Use draft_model"):
        configure(target, speculative_config=spec)
