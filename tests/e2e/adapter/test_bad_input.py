"""Bad input gives one message with the cause and the fix, before weights load where it can."""

import importlib
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from vllm import EngineArgs, ModelRegistry
from vllm.usage.usage_lib import UsageContext

from tests.helpers.configs import configure, edited
from tests.helpers.engine import DEVICE, drafted_by, engine
from tests.helpers.models import heads
from vllm_npu_spec.adapter.settings import Settings
from vllm_npu_spec.devices import get_device


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(enable_prompt_embeds=True), "embeddings. Start without --enable-prompt-embeds"),
        (dict(pipeline_parallel_size=2), "pipeline parallelism. Start without"),
        (dict(kv_cache_dtype="fp8"), "dtype fp8. Start without --kv-cache-dtype"),
        (
            dict(kv_transfer_config={"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"}),
            "per-layer hook.*--kv-transfer-config",
        ),
        (dict(runner="pooling", convert="embed"), "pooling models"),
        (dict(block_size=48), "no block size 48. Drop --block-size"),
        (dict(cpu_offload_gb=1), "weight offloading"),
        (dict(additional_config={"npu_spec": {"adaptiv": True}}), "Did you mean 'adaptive'"),
        (dict(additional_config={"npu-spec": {}}), "Did you mean 'npu_spec'"),
        (dict(additional_config={"npu_spec": {"adaptive": "maybe"}}), "true or false"),
        (dict(additional_config={"npu_spec": {"adaptive": True}}), "needs a drafter"),
        (dict(additional_config={"npu_spec": {"draft_window": -1}}), "a number of tokens"),
        (dict(additional_config={"npu_spec": {"draft_window": True}}), "a number of tokens"),
        (dict(additional_config={"npu_spec": {"draft_window": 99}}), "without a drafter"),
        (dict(additional_config={"npu_spec": "adaptive"}), "must be an object"),
    ],
)
def test_unsupported_options(zoo, options, message):
    with pytest.raises(ValueError, match=message):
        configure(zoo.target(), **options)


@pytest.mark.parametrize(
    ("model_type", "architecture", "message"),
    [
        ("gemma2", "Gemma2ForCausalLM", "a soft cap on attention scores.*Use another model"),
        ("mamba2", "Mamba2ForCausalLM", "recurrent layers"),
    ],
)
def test_unsupported_models(zoo, model_type, architecture, message):
    # Given the class, vLLM need not start a process to inspect it.
    module = importlib.import_module(f"vllm.model_executor.models.{model_type}")
    ModelRegistry.register_model(architecture, getattr(module, architecture))
    folder = zoo.folder()
    config = {"model_type": model_type, "architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        configure(str(folder), skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(num_speculative_tokens=15), "between 1 and 14"),
        (dict(num_speculative_tokens=0), "greater than 0"),
        (dict(fly_window_size=5), "fly_window_size.*Remove it"),
        (dict(rejection_sample_method="block"), "rejection_sample_method='block'"),
    ],
)
def test_unsupported_speculation(zoo, changes, message):
    with pytest.raises(ValueError, match=message):
        configure(zoo.target(), speculative_config=drafted_by(zoo.target(), 3) | changes)


def test_combinations_that_no_backend_serves(zoo, monkeypatch):
    two = dict(tensor_parallel_size=2)
    with pytest.raises(ValueError, match=r"sliding window.*Drop --decode-context"):
        windowed = zoo.target("mistral", num_key_value_heads=1)
        configure(windowed, decode_context_parallel_size=2, **two)

    (target, _), mtp = zoo.with_mtp("deepseek"), {"method": "mtp", "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match="cannot be a draft model"):
        configure(target, speculative_config=mtp | {"method": "draft_model", "model": target.path})
    with pytest.raises(ValueError, match="between 1 and 7"):
        configure(target, speculative_config=mtp | {"num_speculative_tokens": 8})
    with pytest.raises(ValueError, match=r"draft_window does not work .*MLA.*Remove it"):
        window = {"npu_spec": {"draft_window": 512}}
        configure(target, speculative_config=mtp, additional_config=window)
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    with pytest.raises(ValueError, match="Unset VLLM_MLA_DISABLE"):
        configure(target, speculative_config=mtp)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(hidden_size=256), "hidden size of 256, not 128"),
        (dict(vocab_size=300), "vocabulary has 300 tokens, not 259"),
        (dict(eagle_aux_hidden_state_layer_ids=[2, 16, 29]), r"layer ids \[2, 16, 29\].* 4 layers"),
    ],
)
def test_a_head_for_another_target(zoo, changes, message):
    target = zoo.target(num_hidden_layers=4)
    spec = drafted_by(heads.specforge(zoo, target, **changes), 3, "eagle3")
    with pytest.raises(ValueError, match=f"made for another target.*{message}.*Use a head"):
        configure(target, speculative_config=spec)


@pytest.mark.skipif("npu" not in DEVICE, reason="the limits of Ascend's operators")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(head_dim=40), "head size 40"),
        (dict(num_attention_heads=128, num_key_value_heads=1), "128 query heads for each KV head"),
        (dict(max_position_embeddings=300_000), "Set --max-model-len"),
    ],
)
def test_a_model_outside_the_operators_limits(zoo, changes, message):
    with pytest.raises(ValueError, match=f"Ascend's operators cannot serve.*{message}"):
        configure(edited(zoo, zoo.target(), **changes), max_model_len=None)


@pytest.mark.parametrize(
    ("victim", "damage", "message"),
    [
        ("head", "truncated", "truncated or damaged.*Download it again"),
        ("head", "midlayer.self_attn.k_proj.weight", "lacks model.layers.0.self_attn.qkv_proj"),
        ("head", "d2t", "lacks d2t"),
        ("head", "absent", "Cannot find any model weights"),
        ("target", "truncated", "truncated or damaged.*Download it again"),
        ("target", "model.norm.weight", "lacks weights.*model.norm.weight.*Download it again"),
    ],
)
def test_damaged_weights(zoo, victim, damage, message):
    target = zoo.target(num_hidden_layers=4)
    paths = {"target": edited(zoo, target), "head": heads.specforge(zoo, target).path}
    file = Path(paths[victim], "model.safetensors")
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-1000])
    elif damage == "absent":
        file.unlink()
    else:
        save_file({k: v.clone() for k, v in load_file(file).items() if k != damage}, file)
    spec = {"method": "eagle3", "model": paths["head"], "num_speculative_tokens": 2}
    with pytest.raises((ValueError, RuntimeError), match=message), engine(paths["target"], spec):
        pass


def test_mtp_without_mtp_weights(zoo):
    with (
        pytest.raises(ValueError, match="has no MTP module: its config"),
        engine(zoo.target("glm5"), {"method": "mtp", "num_speculative_tokens": 1}),
    ):
        pass
    target = edited(zoo, zoo.target("deepseek"), num_nextn_predict_layers=1)
    spec = {"method": "mtp", "num_speculative_tokens": 1}
    with (
        pytest.raises(ValueError, match=r"lacks weights.*enorm.*has no MTP module"),
        engine(target, spec),
    ):
        pass


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"adaptive": " True "}, True),
        ({" Adaptive": 1}, True),
        ({"adaptive": ""}, False),
        (None, False),
    ],
)
def test_settings_as_people_type_them(zoo, given, expected):
    spec = {"method": "ngram", "num_speculative_tokens": 2}
    config = configure(zoo.target(), speculative_config=spec, additional_config={"npu_spec": given})
    assert Settings.of(config).adaptive is expected


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({}, 32),
        ({"performance_mode": "throughput"}, 32),
        ({"max_num_active_seqs": 40}, 40),
        ({"max_num_seqs": 200}, 200),
        ({"max_num_seqs": 256}, 256),
        ({"max_num_seqs": 1024}, 1024),
        ({"max_num_seqs": 512, "performance_mode": "throughput"}, 512),
    ],
)
def test_only_a_hybrids_default_number_of_requests_is_lowered(zoo, monkeypatch, options, served):
    """A row takes about 50 KB here, and the states may have a quarter of the card."""
    monkeypatch.setattr(type(get_device()), "total_memory", lambda *_: 8 << 20)
    arguments = EngineArgs(zoo.with_mtp("qwen3_5")[0].path, **options)
    config = arguments.create_engine_config(UsageContext.LLM_CLASS)
    assert config.scheduler_config.max_num_seqs == served
    # vLLM runs the hooks again in the engine's process, where another card may be seen.
    monkeypatch.setattr(type(get_device()), "total_memory", lambda *_: 1 << 20)
    config.__post_init__()
    assert config.scheduler_config.max_num_seqs == served
