"""The checks that the other tests rest on: each must fail on a planted fault."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.helpers.engine import assert_greedy, engine, generate, greedy, prompts_of
from tests.helpers.routing import forget_routings
from tests.helpers.steps import Step, assert_acceptance_is_due
from vllm_npu_spec.devices import get_device

PROMPTS = prompts_of(9, 2, 40)


def half_the_bias(route, logits, routing):
    return route(logits, replace(routing, bias=routing.bias / 2))


def swapped_weights(route, logits, routing):
    weights, ids = route(logits, routing)
    return weights.flip(-1), ids


@pytest.mark.parametrize("fault", [half_the_bias, swapped_weights])
def test_a_fault_in_routing_fails_the_half_precision_check(zoo, monkeypatch, fault):
    target = zoo.target("deepseek")
    with engine(target, dtype="bfloat16", enforce_eager=True, enable_prefix_caching=False) as llm:
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(12)), llm.exact)
        forget_routings()
        kernels = get_device().kernels
        monkeypatch.setattr(kernels, "route", partial(fault, kernels.route))
        outputs = generate(llm, PROMPTS, greedy(12))
    with pytest.raises(AssertionError, match=r"no near tie|below the best"):
        assert_greedy(target, PROMPTS, outputs, llm.exact)


@pytest.mark.parametrize("accepted", [0, 1])
def test_a_float32_engines_drafts_get_the_float32_margin(accepted):
    """It accepted the drafter's second choice, or rejected its first."""
    step = Step([1], [accepted], accepted, 1)

    def drafter(text, drafts):
        return torch.tensor([[1.0, 0.99]])

    assert_acceptance_is_due([step._replace(exact=False)], drafter)
    with pytest.raises(AssertionError, match="draft 0"):
        assert_acceptance_is_due([step._replace(exact=True)], drafter)
