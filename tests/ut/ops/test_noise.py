"""The hash behind every random draw, and the draw in two levels."""

import pytest
import torch

from vllm_npu_spec.ops import noise, sampling

# Two in one bucket, two at one offset in different buckets, and one in the last, short bucket.
TOKENS = torch.tensor([3, 77, 131, 200, 255, 258])
LOGITS = torch.tensor([2.0, 1.0, 0.0, -1.0, -3.0, 0.5])
COUNT = 30_000


def settings_of(count, *values):
    return sampling.DrawParams(*torch.tensor([values] * count, dtype=torch.float32).unbind(1))


def draw(seeds, positions):
    """The places in `TOKENS`."""
    keys = noise.keys(torch.tensor([noise.seed_words(seed) for seed in seeds.tolist()]), positions)
    logits = torch.full((259,), -torch.inf).index_put_((TOKENS,), LOGITS).expand(len(keys), -1)
    drawn = sampling.draw(logits, settings_of(len(keys), 1, 0, 259, 1), None, keys)
    return (drawn[:, None] == TOKENS).nonzero()[:, 1]


@pytest.mark.parametrize("varied", ["seed", "high seed bits", "position"])
def test_neighbouring_draws_are_independent_and_follow_the_softmax(varied):
    steps, fixed = torch.arange(2 * COUNT), torch.full((2 * COUNT,), 7)
    inputs = {"seed": (steps, fixed), "high seed bits": (steps << 32, fixed)}
    pairs = draw(*inputs.get(varied, (fixed, steps))).view(COUNT, 2)
    seen = torch.bincount(pairs[:, 0] * 6 + pairs[:, 1], minlength=36)
    expected = COUNT * torch.outer(LOGITS.softmax(0), LOGITS.softmax(0)).flatten()
    assert ((seen - expected) ** 2 / expected).sum() < 66.6  # 99.9%, 35 degrees of freedom


def test_no_hash_value_gives_infinite_noise(monkeypatch):
    monkeypatch.setattr(noise, "mix", lambda bits: bits)
    assert noise.gumbel(torch.tensor([0, noise.MASK]), torch.tensor([0])).isfinite().all()


@pytest.mark.parametrize("values", [(0.6, 0, 20, 0.95), (1.5, 0.1, 1000, 1), (0, 0, 1000, 1)])
def test_a_shortlist_and_a_drafters_candidates_give_what_the_whole_row_gives(values):
    torch.manual_seed(0)
    logits, settings, keys = (
        4 * torch.randn(200, 1000),
        settings_of(200, *values),
        torch.arange(200),
    )
    cutoffs = sampling.cutoffs(logits, settings, None)
    kept = logits >= cutoffs[:, None]
    assert torch.equal(logits >= sampling.cutoffs(logits, settings, 128)[:, None], kept)
    among = sampling.draw_among(*logits.topk(64), settings, True, keys)
    assert torch.equal(among, sampling.draw(logits, settings, cutoffs, keys))
