"""The device's gated delta rule against transformers', on inputs that random models lack."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from tests.e2e.engine import DEVICE
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.devices.delta import DeltaInputs
from vllm_npu_spec.devices.span import Layout

pytestmark = pytest.mark.skipif(DEVICE not in ("cpu", "npu-sim"), reason="it runs in float32")
PLACE, SCRATCH = 2, 7


def repeating(tokens):
    """One key throughout, written at nearly full strength and never forgotten."""
    torch.manual_seed(0)
    key = F.normalize(torch.randn(1, 1, 16), dim=-1).repeat(tokens, 1, 1)
    beta = torch.full((tokens, 1), 0.99)
    return DeltaInputs(key, key.clone(), torch.randn(tokens, 1, 8), beta * 0, beta)


def assert_rule_holds(inputs, num_decodes, standing):
    device, states = get_device(), torch.zeros(SCRATCH + 1, 1, 8, 16)
    device.open(0)
    layout = Layout.of([len(inputs.key)], torch.from_numpy)
    rule = device.kernels.plan_delta(layout, num_decodes, torch.tensor([PLACE]), SCRATCH)
    output = rule(states, inputs)
    rule.commit(torch.tensor([standing - 1]))
    query, key, value, g, beta = (x[None] for x in inputs.part(0, standing))
    expected, state = torch_recurrent_gated_delta_rule(
        query, key, value, g=g, beta=beta, initial_state=None, output_final_state=True
    )
    assert_close(output[:standing], expected[0], atol=1e-4, rtol=0)
    assert_close(states[PLACE], state[0].mT, atol=1e-4, rtol=0)


def test_a_prompt_of_one_repeated_token():
    assert_rule_holds(repeating(150), 0, 150)


@pytest.mark.parametrize("standing", [1, 3])
def test_a_nan_in_a_rejected_draft_reaches_neither_the_state_nor_earlier_tokens(standing):
    inputs = repeating(4)
    for tensor in inputs:
        tensor[standing:] = torch.nan
    assert_rule_holds(inputs, 1, standing)
