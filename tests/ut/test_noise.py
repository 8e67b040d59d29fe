"""The hash behind every random draw."""

import pytest
import torch

from vllm_npu_spec.sampling import noise

LOGITS = torch.tensor([2.0, 1.0, 0.0, -1.0, -3.0, 0.5])
COUNT = 60_000


def draw(seeds, positions):
    bits = noise.keys(seeds, positions)[:, None] ^ noise.mix(torch.arange(len(LOGITS)))
    return (LOGITS + noise.gumbel(bits)).argmax(-1)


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
    assert noise.gumbel(torch.tensor([0, noise.MASK])).isfinite().all()
