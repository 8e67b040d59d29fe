"""A checkpoint that lacks any tensor of its model is refused, and the error names the parameter."""

import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.helpers.configs import edited
from tests.helpers.engine import drafted_by
from tests.helpers.models import heads
from tests.helpers.models.hybrid import quantized_hybrid
from tests.helpers.models.quantized import Source, compressed_tensors, group, mixed, modelslim
from tests.helpers.models.unlisted import unlisted
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.real_files.sources import FILES
from tests.helpers.w8a8 import small_engine

slow = partial(pytest.param, marks=pytest.mark.slow)
MTP = {"method": "mtp", "num_speculative_tokens": 1}
EXPORTS = {
    "modelslim": partial(modelslim, kind_of=mixed),
    "compressed": lambda source: compressed_tensors(source, group(["Linear"])),
}


def without(zoo, path, *patterns):
    """A copy whose files lack the tensors that match. Its config and description are unchanged."""
    folder, unmatched = shutil.copytree(path, zoo.folder(), dirs_exist_ok=True), set(patterns)
    for file in Path(folder).glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for pattern in patterns:
            for name in list(filter(re.compile(pattern).search, tensors)):
                unmatched.discard(pattern)
                del tensors[name]
        save_file(tensors, file)
    assert not unmatched
    return Checkpoint(str(folder), None)


def refusal(target, spec=None, **options):
    with pytest.raises(ValueError, match=" lacks ") as error, small_engine(target, spec, **options):
        pass
    return str(error.value)


def assert_names(message, culprit, parameters):
    """These parameters, and no others."""
    listed = re.fullmatch(rf"{re.escape(culprit.path)} lacks weights: (.*?)\. [A-Z].*", message)
    names = {re.sub(r"^model\.|routed_experts\.", "", name) for name in listed[1].split(", ")}
    assert names == set(parameters)


@pytest.mark.parametrize("export", ["modelslim", slow("compressed")])
def test_a_quantized_checkpoint_without_the_mtp_module_that_its_config_names(zoo, export):
    target = EXPORTS[export](Source(zoo, zoo.target("deepseek")))
    message = refusal(edited(zoo, target, num_nextn_predict_layers=1), MTP)
    assert re.search(r"lacks weights.*enorm.* and \d+ more.*has no MTP module", message)


@pytest.mark.slow
def test_a_quantized_hybrid_without_its_mtp_module(zoo):
    target = without(zoo, quantized_hybrid(zoo, "qwen3_5_moe").path, r"^mtp\.")
    assert re.search(r"lacks weights.*model\.fc\.weight.*has no MTP module", refusal(target, MTP))


# Each tensor that is dropped, and the parameter that it belongs to.
EXPERTS = {
    "1.mlp.experts.2.up_proj.weight": "1.mlp.experts.w13_weight",
    "1.mlp.experts.3.down_proj.weight": "1.mlp.experts.w2_weight",
}
PARTS = EXPERTS | {
    "0.self_attn.k_proj.weight": "0.self_attn.qkv_proj.weight",
    "1.self_attn.o_proj.weight": "1.self_attn.o_proj.weight",
}
STATIC = {
    "0.self_attn.v_proj.quant_bias": "0.self_attn.qkv_proj.quant_bias",
    "0.self_attn.q_proj.input_offset": "0.self_attn.qkv_proj.input_offset",
    "0.input_layernorm.bias": "0.input_layernorm.bias",
    "1.mlp.up_proj.weight": "1.mlp.gate_up_proj.weight",
}


def float_moe(zoo):
    return zoo.target("qwen3_moe").path


def static_and_shifted(zoo):
    return modelslim(Source(zoo, zoo.target()).shift_norms(), mixed).path


@pytest.mark.parametrize(
    ("make", "parts", "options"),
    [
        (float_moe, EXPERTS, {}),
        slow(float_moe, PARTS, {"load_format": "safetensors", "dtype": "float16"}),
        (lambda zoo: FILES / "msmodelslim-w4a8", EXPERTS, {}),
        slow(lambda zoo: FILES / "msmodelslim-moe", PARTS, {}),
        slow(static_and_shifted, STATIC, {}),
    ],
    ids=["float", "safetensors", "w4a8", "w8a8", "static"],
)
def test_a_target_without_a_shard_an_expert_or_a_scale(zoo, make, parts, options):
    target = without(zoo, make(zoo), *(rf"layers\.{name}$" for name in parts))
    expected = [f"layers.{name}" for name in parts.values()]
    assert_names(refusal(target, **options), target, expected)


@pytest.mark.slow
def test_a_target_without_its_output_layer(zoo):
    target = without(zoo, zoo.target().path, "lm_head")
    assert_names(refusal(target), target, ["lm_head.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensor", "parameter"),
    [("1.mlp.gate_proj", "layers.1.mlp.gate_up_proj"), ("embed_tokens", "embed_tokens")],
)
def test_a_draft_model_without_a_tensor(zoo, tensor, parameter):
    draft = without(zoo, zoo.target().path, tensor)
    assert_names(refusal(zoo.target(), drafted_by(draft, 1)), draft, [f"{parameter}.weight"])


@pytest.mark.slow
def test_a_float_mtp_module_without_its_projection(zoo):
    target = without(zoo, zoo.with_mtp("deepseek")[0].path, r"layers\.2\.self_attn\.o_proj")
    assert_names(refusal(target, MTP), target, ["layers.2.mtp_block.self_attn.o_proj.weight"])


@pytest.mark.slow
def test_a_head_that_needs_an_output_layer_from_a_target_that_has_none(zoo):
    """vLLM's Cohere takes its logits from its embedding layer."""
    target = unlisted(zoo, "cohere", tie_word_embeddings=True, num_hidden_layers=2)
    head = heads.original_eagle(zoo, zoo.target(num_hidden_layers=2))
    assert "lacks lm_head.weight." in refusal(target, drafted_by(head, 1, "eagle"))
