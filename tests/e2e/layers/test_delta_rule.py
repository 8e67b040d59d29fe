"""The gated delta rule on inputs that random models lack, and the precision of its state."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule
from vllm import EngineArgs

from tests.helpers.engine import (
    DEVICE,
    assert_greedy,
    engine,
    generate,
    greedy,
    prompts_of,
    worker_of,
)
from tests.helpers.models.hybrid import hybrid_with_mtp
from vllm_npu_spec.cache.recurrent import kept_per_row
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops.delta import DeltaInputs
from vllm_npu_spec.ops.span import Layout
from vllm_npu_spec.tools import sim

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
def test_a_rejected_draft_reaches_neither_the_state_nor_earlier_tokens(standing):
    inputs = repeating(4)
    for tensor in inputs:
        tensor[standing:] = -100
    assert_rule_holds(inputs, 1, standing)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("num_decodes", [0, 1])
def test_a_float32_state_keeps_what_16_bits_would_round_away(dtype, num_decodes):
    """These tokens write nothing, and each takes 0.01% off the state."""
    device, before = get_device(), torch.rand(SCRATCH + 1, 1, 8, 16) + 1
    device.open(0)
    query, key, value, g, beta = repeating(4)
    inputs = DeltaInputs(
        *(x.to(dtype) for x in (query, key, value)), g - 1e-4, (beta * 0).to(dtype)
    )
    layout, states = Layout.of([4], torch.from_numpy), before.clone()
    rule = device.kernels.plan_delta(layout, num_decodes, torch.tensor([PLACE]), SCRATCH)
    rule(states, inputs)
    rule.commit(torch.tensor([3]))
    assert_close(states[PLACE], before[PLACE] * inputs.g.sum().exp(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "options", "kept"),
    [
        ("qwen3_5", {"dtype": "float16"}, torch.float32),
        ("qwen3_next", {"dtype": "bfloat16"}, torch.float32),  # Its config asks for nothing.
        ("qwen3_next", {"dtype": "float16"}, torch.float32),
        ("qwen3_next", {"mamba_cache_dtype": "bfloat16"}, torch.bfloat16),
        ("qwen3_5", {"mamba_ssm_cache_dtype": "float16"}, torch.float16),
    ],
)
def test_the_state_has_16_bits_only_on_request(zoo, family, options, kept):
    config = EngineArgs(hybrid_with_mtp(zoo, family)[0].path, **options).create_engine_config()
    assert kept_per_row(config)["states"].dtype is kept


@pytest.mark.parametrize(
    ("dtype", "asked", "kept"),
    [
        ("bfloat16", "auto", torch.float32),
        pytest.param("float16", "auto", torch.float32, marks=pytest.mark.slow),
        pytest.param("bfloat16", "bfloat16", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("float16", "bfloat16", torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_a_half_precision_engine_keeps_the_state_as_asked(zoo, dtype, asked, kept):
    def fused_calls():
        return sim.stats()["calls"].get("npu_recurrent_gated_delta_rule", 0)

    (target, _), prompts, before = hybrid_with_mtp(zoo, "qwen3_5"), prompts_of(3, 70), fused_calls()
    spec = {"method": "mtp", "num_speculative_tokens": 2}
    with engine(target, spec, [2], dtype=dtype, mamba_ssm_cache_dtype=asked) as llm:
        states = worker_of(llm).runner.step.target.state.layers["delta_state"].state["states"]
        assert states.dtype is kept
        assert_greedy(target, prompts, generate(llm, prompts, greedy(8)), exact=False)
    assert (fused_calls() > before) == (DEVICE == "npu-sim" and dtype == asked)
