"""Checkpoints and heads load as their real tools wrote them, by `helpers/real_files/make.sh`."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.drafts import watch_drafts
from tests.helpers.engine import EXACT, NO_LOOKUP, drafted_by, greedy, stats_of
from tests.helpers.margins import HALF_MARGIN
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.real_files import reference
from tests.helpers.real_files.checks import (
    assert_recorded_drafts,
    logprob_errors,
)
from tests.helpers.real_files.heads import NEW_TOKENS, TARGET, K
from tests.helpers.real_files.sources import FILES, recorded
from tests.helpers.w8a8 import assert_drafts_are_best, assert_matches, small_engine
from vllm_npu_spec.ops.int8 import unpack

slow = partial(pytest.param, marks=pytest.mark.slow)
# The plugin serves W8A8_MIX dynamically, and a part in float if it is fused with a float one.
HOW_SERVED = {"msmodelslim-mix": dict(dynamic=True, unrounded=["model.layers.1.mlp.up_proj"])}


@pytest.mark.parametrize(
    "name",
    [
        "llmcompressor-dynamic",
        "llmcompressor-static",
        slow("llmcompressor-glm-mtp"),
        slow("llmcompressor-deepseek"),
        "msmodelslim-dynamic",
        "msmodelslim-static",
        "msmodelslim-moe",
        "msmodelslim-mix",
        "msmodelslim-w4a8",
        slow("msmodelslim-c8"),
        slow("msmodelslim-rotated"),
        slow("msmodelslim-older"),
    ],
)
def test_quantized(name):
    target = reference.load(FILES / name, **HOW_SERVED.get(name, {}))
    with small_engine(target, target.mtp and {"method": "mtp", "num_speculative_tokens": 2}) as llm:
        assert_matches(llm, target)
        # The reference could share a misreading of the files, but the float model cannot.
        assert logprob_errors(llm, name, "original").median() < (1 if "w4a8" in name else 0.25)
        if "tool" in recorded(name):
            assert logprob_errors(llm, name, "tool").median() < (1e-3 if EXACT else 0.1)
        if target.mtp:
            assert_drafts_are_best(llm, partial(target.mtp.drafts, target.module), 2)


@pytest.mark.slow
def test_biases_of_zero_are_not_added():
    """The export has a bias for every norm, but shifts only the two of each layer."""
    with small_engine(str(FILES / "msmodelslim-mix"), enforce_eager=True) as llm:
        (names,) = llm.apply_model(lambda model: [name for name, _ in model.named_parameters()])
    biased = {name.split(".")[-2] for name in names if name.endswith("norm.bias")}
    assert biased == {"input_layernorm", "post_attention_layernorm"}


def test_four_bits_are_read_in_the_order_that_the_tool_wrote_them():
    """It also stores 8 times the sum of each output's weights, from before it packed them."""
    (file,) = (FILES / "msmodelslim-w4a8").glob("*.safetensors")
    tensors = load_file(file)
    layers = [name.removesuffix("scale_bias") for name in tensors if name.endswith("scale_bias")]
    assert len(layers) == 28
    for layer in layers:
        weight = unpack(tensors[f"{layer}weight"].view(torch.uint8))
        sums = 8 * (weight * tensors[f"{layer}weight_scale"]).sum(1)
        assert torch.allclose(sums, tensors[f"{layer}scale_bias"].sum(1), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "method", "target"),
    [
        ("speculators-llama", None, None),
        slow("speculators-qwen3", None, None),
        slow("speculators-two-layers", None, None),
        ("specforge-llama", "eagle3", TARGET),
        ("eagle-llama", "eagle", TARGET),
        ("specforge-dspark", "dspark", TARGET),
        ("deepspec-qwen3_5", "dspark", TARGET),
        ("dflash-2", "dflash", TARGET),
        slow("speculators-dflash2", "dflash", TARGET),
        # The same target after ModelSlim's QuaRot. The records are from the unrotated one.
        ("specforge-llama", "eagle3", "msmodelslim-rotation"),
        slow("speculators-llama", "eagle3", "msmodelslim-rotation"),
        slow("speculators-qwen3", "eagle3", "msmodelslim-rotation"),
    ],
)
def test_head(name, method, target, cached_target):
    """A speculators head is the model, as in `vllm serve HEAD`, and names its target itself."""
    head = Checkpoint(str(FILES / name), None)
    model, spec = (str(FILES / target), drafted_by(head, K, method)) if method else (head, None)
    sizes = {"compilation_config": {"cudagraph_capture_sizes": [K + 1]}}
    with small_engine(model, spec, **sizes, **NO_LOOKUP) as llm:
        assert logprob_errors(llm, TARGET, "original").max() < (1e-3 if EXACT else HALF_MARGIN)
        for request in recorded(name)["requests"]:
            prompt, params = (
                request["prompt"],
                greedy(NEW_TOKENS, allowed_token_ids=[request["token"]]),
            )
            (history,) = watch_drafts(llm, [prompt], params)
            by_count = {len(text) - len(prompt): drafts for text, drafts in history}
            counts = [count for count in by_count if count <= NEW_TOKENS]  # The device runs ahead.
            assert len(counts) >= 2
            for count in counts:
                assert_recorded_drafts(by_count[count], request["steps"][count - 1])
        assert stats_of(llm)["replays"] > 0
