"""Quantized checkpoints give what a reference with the dequantized tensors gives."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers.drafts import assert_drafts_match, watch_drafts
from tests.helpers.engine import DTYPE, counters, drafted_by, engine, generate, greedy, prompts_of
from tests.helpers.models import heads
from tests.helpers.models.quantized import (
    Source,
    compressed_tensors,
    edit_json,
    group,
    mixed,
    modelslim,
)
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.w8a8 import assert_drafts_are_best, assert_matches, small_engine


def assert_refused(checkpoint, words):
    with pytest.raises(ValueError, match=words), small_engine(checkpoint):
        pass


def accepted_share(llm):
    verified, accepted = counters(llm)
    return sum(accepted) / sum(verified)


def test_modelslim_with_shifted_norms_and_itself_as_the_draft(zoo):
    source = Source(zoo, zoo.target("llama")).shift_norms()
    target = modelslim(source, mixed, bits_in_int64=True)
    with small_engine(target, drafted_by(target, 2)) as llm:
        assert_matches(llm, target)
        assert accepted_share(llm) > 0.8


@pytest.mark.slow
def test_modelslim_from_the_old_exporter_with_a_float_draft(zoo):
    original = zoo.target("qwen2")
    target = modelslim(Source(zoo, original), lambda name: "W8A8", old_exporter=True)
    # The flag outranks what the source model left in the config.
    edit_json(target, "config.json", quantization_config={"quant_method": "fp8"})
    with small_engine(target, drafted_by(original, 2), quantization="ascend") as llm:
        assert_matches(llm, target)
        assert accepted_share(llm) > 0.6


def static_and_dynamic(source, **options):
    return compressed_tensors(
        source,
        group(["re:.*[qkv]_proj"], weights="tensor", dynamic=False, symmetric=False),
        group(["re:.*(gate|up)_proj"], dynamic=False),
        group(["Linear"]),
        ignore=["model.layers.0.self_attn.o_proj", r"re:.*1\.mlp\.down_proj"],
        **options,
    )


def test_compressed_tensors_with_a_float_eagle3_head(zoo):
    target = static_and_dynamic(Source(zoo, zoo.target("qwen2", num_hidden_layers=4)))
    head = heads.specforge(zoo, target)
    with small_engine(target, drafted_by(head, 2, "eagle3")) as llm:
        assert_matches(llm, target)
        assert_drafts_are_best(llm, partial(head.module.drafts, target.module), 2)


def per_tensor_experts(source, **options):
    experts = group([r"re:.*\.experts\..*_proj"], weights="tensor")
    return compressed_tensors(source, experts, group(["Linear"]), **options)


@pytest.mark.parametrize(
    "export", [partial(modelslim, kind_of=mixed), per_tensor_experts], ids=["slim", "compressed"]
)
def test_deepseek_with_mtp(zoo, export):
    target = export(Source(zoo, *zoo.with_mtp("deepseek")))
    with small_engine(target, {"method": "mtp", "num_speculative_tokens": 2}) as llm:
        assert_matches(llm, target)
        assert_drafts_are_best(llm, partial(target.mtp.drafts, target.module), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_moe", "bfloat16"), ("glm4_moe", DTYPE), ("qwen3", "float16")]
)
def test_other_families_and_dtypes(zoo, family, dtype):
    target = modelslim(Source(zoo, zoo.target(family)), mixed, bits_in_int64=dtype == "float16")
    with small_engine(target, dtype=dtype) as llm:
        assert_matches(llm, target, exact=dtype == "float32")


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("mlp.experts.3.up_proj", r"lacks weights: model.layers.1.mlp.experts\S*w13_weight_scale"),
        ("self_attn.q_proj", "has model.layers.1.self_attn.q_proj.weight, but not both"),
    ],
)
def test_a_missing_scale_is_named(zoo, layer, words):
    source = Source(zoo, zoo.target("qwen3_moe"))
    target = compressed_tensors(source, group(["Linear"]), ignore=["re:.*k_proj"])
    file = Path(target.path) / "model.safetensors"
    tensors = load_file(file)
    del tensors[f"model.layers.1.{layer}.weight_scale"]
    save_file(tensors, file)
    assert_refused(target, words)


def test_a_fused_layer_cannot_be_static_in_part(zoo):
    static = group(["re:.*k_proj"], dynamic=False)
    target = compressed_tensors(Source(zoo, zoo.target()), static, group(["Linear"]))
    assert_refused(target, "different schemes for the parts of model.layers.0.self_attn.qkv_proj")


def test_asymmetric_modelslim_weights_are_refused(zoo):
    target = modelslim(Source(zoo, zoo.target()), mixed, old_exporter=True)
    (file,) = Path(target.path).glob("*.safetensors")
    tensors = load_file(file)
    tensors["model.layers.0.mlp.up_proj.weight_offset"] += 3
    save_file(tensors, file)
    assert_refused(target, "asymmetric weights")


def four_bits(name):
    return "W4A8_DYNAMIC"


@pytest.mark.slow
def test_w4a8_in_every_kind_of_layer_with_every_accepted_count(zoo):
    target = modelslim(Source(zoo, *zoo.with_mtp("deepseek", True)), four_bits)
    with small_engine(target, {"method": "mtp", "num_speculative_tokens": 2}) as llm:
        assert_matches(llm, target)
        histories = watch_drafts(llm, prompts_of(2, 5, 9, 12), greedy(20))
        assert_drafts_match(histories, partial(target.mtp.drafts, target.module), 2, exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dense", "experts", "expert-parallel"])
def test_w4a8_on_two_ranks(zoo, case):
    whole_experts = case == "expert-parallel"

    def ranks(name):
        return 1 if whole_experts and ".experts." in name else 2

    if case == "dense":  # On Ascend its MLP, of 96 columns a rank, is widened to 8 bits.
        original = zoo.target("llama", attention_bias=True, num_key_value_heads=1)
    else:
        original = zoo.target("qwen3_moe", moe_intermediate_size=128)
    target = modelslim(Source(zoo, original), four_bits, ranks=ranks)
    with small_engine(target, tensor_parallel_size=2, enable_expert_parallel=whole_experts) as llm:
        assert_matches(llm, target)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dense", "experts", "expert-parallel"])
def test_two_ranks(zoo, monkeypatch, case):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    whole_experts, spec = case == "expert-parallel", None

    def ranks(name):
        return 1 if whole_experts and ".experts." in name else 2

    if case == "dense":  # It has biases in row-parallel layers, and a replicated KV head.
        original = zoo.target("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=1)
        target = modelslim(Source(zoo, original), mixed, ranks=ranks)
    else:
        export = partial(modelslim, kind_of=mixed) if whole_experts else per_tensor_experts
        target = export(Source(zoo, *zoo.with_mtp("deepseek")), ranks=ranks)
        spec = {"method": "mtp", "num_speculative_tokens": 2}
    options = dict(tensor_parallel_size=2, enable_expert_parallel=whole_experts)
    with small_engine(target, spec, **options) as llm:
        assert_matches(llm, target)
        if spec:
            assert_drafts_are_best(llm, partial(target.mtp.drafts, target.module), 2)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_smollm2_keeps_its_acceptance(zoo):
    demo = Path(__file__).parents[3] / "examples/smollm2-135m-eagle3"
    path = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    original = Checkpoint(path, AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32))
    quantized = compressed_tensors(Source(zoo, original), group(["Linear"]))
    chat = partial(AutoTokenizer.from_pretrained(path).apply_chat_template, return_dict=False)
    prompts = [
        chat([{"role": "user", "content": text}], add_generation_prompt=True)
        for text in json.loads((demo / "eval_prompts.json").read_text())
    ]
    spec, shares = drafted_by(Checkpoint(str(demo), None), 3, "eagle3"), []
    options = dict(max_num_seqs=20, batch_sizes=[5, 10, 20], kv_cache_memory_bytes=512 << 20)
    for target in (original, quantized):
        with engine(target, spec, **options) as llm:
            generate(llm, prompts, greedy(64, ignore_eos=False))
            shares.append(accepted_share(llm))
    print(f"accepted drafts: float {shares[0]:.3f}, W8A8 {shares[1]:.3f}")
    assert shares[1] > 0.9 * shares[0] > 0.05
