"""What cannot run, or would ruin acceptance, is refused by name while the config is built."""

import re
from unittest.mock import patch

import pytest
from vllm import EngineArgs

from tests.helpers.models import heads
from tests.helpers.models.quantized import Source, compressed_tensors, edit_json, group, modelslim
from vllm_npu_spec.log import logger

DESCRIPTION = "quant_model_description.json"
LAYER = "model.layers.0"
QUAROT = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}


def configure(checkpoint, **options):
    return EngineArgs(checkpoint.path, max_model_len=64, **options).create_engine_config()


def refused(words):
    return pytest.raises(ValueError, match=re.escape(words))


def spec_of(method, checkpoint=None):
    model = {"model": checkpoint.path} if checkpoint else {}
    return {"speculative_config": {"method": method, "num_speculative_tokens": 2, **model}}


def transform(location):
    uses = [{"targets": ["Linear"], "location": location}]
    return {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": uses}}}}


def dynamic(name):
    return "W8A8_DYNAMIC"


def compressed(source, **changes):
    checkpoint = compressed_tensors(source, group(["Linear"]))
    config = {"quant_method": "compressed-tensors", "config_groups": {"0": group(["Linear"])}}
    edit_json(checkpoint, "config.json", quantization_config=config | changes)
    return checkpoint


def changed(side, **changes):
    scheme = group(["Linear"])
    return {"config_groups": {"0": scheme | {side: scheme[side] | changes if changes else None}}}


@pytest.fixture
def source(zoo):
    return Source(zoo, zoo.target(num_hidden_layers=4))


@pytest.mark.parametrize("method", ["fp8", "awq", "gptq"])
def test_other_methods(zoo, method):
    checkpoint = zoo.save(zoo.target().module)
    with refused(f"quantization method {method}"):
        configure(checkpoint, quantization=method)
    edit_json(checkpoint, "config.json", quantization_config={"quant_method": method})
    with pytest.raises(ValueError, match=rf"quantization method \w*{method}"):
        configure(checkpoint)


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({f"{LAYER}.mlp.up_proj.weight": "W4A4_DYNAMIC"}, "scheme W4A4_DYNAMIC"),
        ({f"{LAYER}.mlp.up_proj.weight_scale_second": "W4A8_DYNAMIC"}, "per-group weight"),
        ({f"{LAYER}.mlp.up_proj.weight": "W8A16"}, "scheme W8A16"),
        ({f"{LAYER}.block_sparse_moe.gate.weight": "W8A8"}, "block_sparse_moe.gate.weight"),
        ({"group_size": 64}, "per-group weight scales"),
        ({"metadata": {"quarot": {}}}, "rotations at run time"),
        ({"lm_head.weight": "W8A8"}, "an int8 head"),
        ({f"{LAYER}.mlp.experts.0.up_proj.input_scale": "W8A8"}, "experts with static"),
        ({f"{LAYER}.mlp.down_proj.div.mul_scale": "FLOAT"}, "smoothing"),
        ({f"{LAYER}.self_attn.kv_b_proj.bias": "FLOAT"}, "kv_b_proj.bias"),
    ],
)
def test_modelslim_features(source, entries, words):
    with refused(words):
        configure(modelslim(source, dynamic, **entries))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (changed("weights", num_bits=4), "scheme W4A8"),
        (changed("input_activations"), "scheme W8A16"),
        (changed("weights", type="float"), "fp8"),
        (changed("weights", strategy="group", group_size=32), "per-group weight"),
        (changed("weights", symmetric=False), "asymmetric weights"),
        (changed("input_activations", symmetric=False), "asymmetric dynamic"),
        (changed("input_activations", strategy="tensor"), "dynamic per-tensor"),
        (changed("weights"), "attention or output quantization"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, "KV-cache quantization"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (transform("input"), "rotation at run time"),
    ],
)
def test_compressed_tensors_features(source, changes, words):
    with refused(words):
        configure(compressed(source, **changes))


def test_w4a8_that_is_not_packed(source):
    with refused("the older exporter's W4A8"):
        configure(modelslim(source, lambda name: "W4A8_DYNAMIC", old_exporter=True))


@pytest.mark.parametrize(
    "entries",
    [
        {"kv_cache_type": "C8", f"{LAYER}.self_attn.k_proj.kv_cache_scale": "C8"},
        {
            "fa_quant_type": "FAKQuant",
            f"{LAYER}.self_attn.fa_k.scale": "FAQuant",
            f"{LAYER}.self_attn.quant_type": "INT8",
        },
        {"indexer_quant_type": "INT8_DYNAMIC", f"{LAYER}.self_attn.indexer.quant_type": "QK_INT8"},
    ],
)
def test_an_int8_cache_is_not_refused_but_its_cost_is_logged(source, entries):
    with patch.object(logger, "warning_once") as warning:
        configure(modelslim(source, dynamic, **entries), dtype="bfloat16")
    lines = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert any(re.search("C8.*in bfloat16.*2 times the cache memory.*50%", line) for line in lines)


def test_flags_that_do_not_fit_the_checkpoint(zoo, source):
    with refused(f"has no {DESCRIPTION}"):
        configure(zoo.target(), quantization="ascend")
    with refused("Start without --load-format"):
        configure(modelslim(source, dynamic), load_format="pt")


@pytest.mark.parametrize("format", ["ascend", "compressed-tensors"])
def test_a_rotated_target_needs_a_matching_head(zoo, source, format):
    if format == "ascend":  # Only an Eagle3 head can have the rotation folded in.
        target = modelslim(source, dynamic, optional=QUAROT)
        method, head = "eagle", heads.original_eagle(zoo, target)
    else:
        target = compressed(source, **transform("weight_input"))
        method, head = "eagle3", heads.specforge(zoo, target)
    with refused("is rotated"):
        configure(target, **spec_of(method, head))
    edit_json(head, "config.json", matches_rotated_target=True)
    for options in ({}, spec_of(method, head), spec_of("draft_model", zoo.target())):
        assert configure(target, **options).quant_config.get_name() == format


def test_only_modelslim_rotates_the_mtp_module_too(zoo):
    target = modelslim(Source(zoo, *zoo.with_mtp("deepseek")), dynamic, optional=QUAROT)
    assert configure(target, **spec_of("mtp")).quant_config.contents.rotated
    target = compressed(Source(zoo, *zoo.with_mtp("deepseek")), **transform("weight_input"))
    with refused("is rotated"):
        configure(target, **spec_of("mtp"))
