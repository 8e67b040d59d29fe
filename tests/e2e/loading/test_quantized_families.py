"""A ModelSlim export of each family loads, under that family's own names for its tensors."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DeepseekV3Config

from tests.helpers.drafts import watch_drafts
from tests.helpers.engine import greedy, stats_of
from tests.helpers.models.hybrid import HYBRIDS, hybrid_with_mtp
from tests.helpers.models.kimi import as_published_kimi
from tests.helpers.models.quantized import int4_tensors, integers_of, rounding_linear, split_experts
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.w8a8 import PROMPTS, assert_matches, small_engine

pytestmark = pytest.mark.slow
ROUTED = r"^(?!mtp).*\.experts\."
INDEXED = r"\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj|wq_b)$|mlp\..*_proj$"
# The layers in 4 bits, and of the others those in 8.
RECIPES = {
    "kimi_k25": (ROUTED, INDEXED),
    "minimax_m2": (ROUTED, r"self_attn\..*_proj$"),
    "glm5": (ROUTED, INDEXED),
    "qwen3_5": (r"in_proj_(qkv|z)$", r"(self_attn|mlp)\..*_proj$|visual\.blocks.*(qkv|fc1)$"),
    "qwen3_5_moe": (ROUTED, r"^model.*self_attn\.[qkv]_proj$|in_proj_qkv$"),
    "qwen3_next": (ROUTED + r"|in_proj_qkvz$", r"self_attn\.[qkv]_proj$|\.experts\."),
}


def one_by_one(name, tensor):
    """ModelSlim saves stacked experts apart."""
    experts, _, kind = name.rpartition(".")
    if not experts.endswith(".experts"):
        return {name: tensor}
    parts = kind.removesuffix("_proj").split("_")
    return {
        f"{experts}.{index}.{part}_proj.weight": weight.clone()
        for index, weights in enumerate(tensor)
        for part, weight in zip(parts, weights.chunk(len(parts)), strict=True)
    }


def int8_tensors(weight):
    column = weight.abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / column).round().to(torch.int8), "weight_scale": column}


def export(zoo, source, four, eight, edit):
    """The reference has the weights that the files stand for."""
    folder, twin = (shutil.copytree(source.path, zoo.folder(), dirs_exist_ok=True) for _ in "ab")
    stored, floats, kinds = {}, {}, {}
    for key, whole in load_file(folder / "model.safetensors").items():
        for name, tensor in one_by_one(key, whole).items():
            layer, saved = name.removesuffix(".weight"), None
            if re.search(four, layer) and tensor.dim() == 2:
                saved = int4_tensors(tensor)
            elif re.search(eight, layer) and tensor.dim() == 2:
                saved = int8_tensors(tensor)
            if not saved:
                stored[name] = floats[name] = tensor
                continue
            scale = saved["weight_scale"]
            floats[name] = integers_of(saved["weight"], scale) * scale
            stored |= {f"{layer}.{part}": value for part, value in saved.items()}
    save_file(floats, twin / "model.safetensors", metadata={"format": "pt"})
    save_file(stored, folder / "model.safetensors")
    if edit:
        edit(folder)
    stored = load_file(folder / "model.safetensors")
    for name in stored:
        layer = name.rpartition(".")[0]
        kind = "W4A8_DYNAMIC" if f"{layer}.scale_bias" in stored else "W8A8_DYNAMIC"
        kinds[name] = kind if f"{layer}.weight_scale" in stored else "FLOAT"
    assert set(kinds.values()) == {"FLOAT", "W4A8_DYNAMIC", "W8A8_DYNAMIC"}
    Path(folder, "quant_model_description.json").write_text(
        json.dumps(kinds | {"version": "1.0.0"})
    )
    return Checkpoint(str(folder), type(source.module).from_pretrained(twin, dtype=torch.float32))


def round_inputs(model, pattern):
    split_experts([layer for layer in model.modules() if hasattr(layer, "input_layernorm")])
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and re.search(pattern, name):
            layer.forward = rounding_linear(name, layer.weight, layer.bias, None, 0)


@pytest.mark.parametrize("family", RECIPES)
def test_family(zoo, monkeypatch, family):
    monkeypatch.setattr(DeepseekV3Config, "model_type", "deepseek_v3")  # vLLM renames it for Kimi.
    if family in HYBRIDS:
        source, mtp = hybrid_with_mtp(zoo, family)
    else:
        source, mtp = zoo.with_mtp(family) if family == "glm5" else (zoo.target(family), None)
    four, eight = RECIPES[family]
    if family == "glm5":  # Its MTP module is the last layer, whose experts stay in 8 bits.
        four = rf"^(?!model\.layers\.{source.module.config.num_hidden_layers}\.).*\.experts\."
    edit = as_published_kimi if family == "kimi_k25" else None
    target = export(zoo, source, four, eight, edit)
    # A part that is fused with a float one takes its input as it is.
    round_inputs(target.module, f"{four}|{eight.replace('|in_proj_qkv$', '')}")

    with small_engine(target, mtp and {"method": "mtp", "num_speculative_tokens": 2}) as llm:
        assert_matches(llm, target)
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"] > 0
        if mtp:  # Its reference is not quantized, so a few drafts differ.
            states = [state for each in watch_drafts(llm, PROMPTS, greedy(8)) for state in each]
            same = [drafts[:1] == mtp.drafts(target.module, text, 1) for text, drafts in states]
            assert sum(same) > 0.7 * len(same)
