"""Architectures without a family: served from standard layers, or refused by the missing feature.

And a vision checkpoint that can serve only text.
"""

import pytest
import torch
from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.exceptions import VLLMValidationError
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import get_rope

from tests.helpers.configs import configure, edited
from tests.helpers.engine import (
    DEVICE,
    assert_all_accepted,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    stats_of,
    worker_of,
)
from tests.helpers.models.targets import VOCAB
from tests.helpers.models.unlisted import import_class, llava, unlisted
from vllm_npu_spec.adapter.registration import register_with_vllm

slow = pytest.mark.slow
PROMPTS = prompts_of(3, 40)
EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        # Layer norms, attention beside the MLP, and scaled logits from the embedding layer.
        ("cohere", dict(logit_scale=3.0, tie_word_embeddings=True)),
        pytest.param("granitemoe", dict(EXPERTS, attention_multiplier=0.1), marks=slow),
        pytest.param("nemotron", {}, marks=slow),
    ],
)
def test_an_unlisted_decoder_is_served_with_a_warning(zoo, plugin_log, model_type, changes):
    target = unlisted(zoo, model_type, **changes)
    with engine(target, drafted_by(target, 2), batch_sizes=[2]) as llm:
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(10)))
        assert_all_accepted(llm)
        stats = stats_of(llm)
        assert stats["replays"] == stats["decode_steps"] > 0
    assert f"no test of the architecture {type(target.module).__name__}" in plugin_log.text


@slow
def test_a_model_whose_forward_has_an_argument_without_a_default(zoo):
    """InternLM2, whose own config is remote code. So this is Llama's, with dummy weights."""
    import_class("InternLM2ForCausalLM")
    path = edited(zoo, zoo.target(), architectures=["InternLM2ForCausalLM"], bias=False)
    with engine(path, batch_sizes=[2], load_format="dummy") as llm:
        assert [len(output) for output in generate(llm, PROMPTS, greedy(4))] == [4, 4]
        assert type(worker_of(llm).runner.step.target.model).__name__ == "InternLM2ForCausalLM"


@pytest.mark.parametrize(
    ("model_type", "changes", "feature"),
    [
        ("bloom", {}, "ALiBi"),
        ("phi3", {}, "models that vLLM builds from transformers' modules"),
        ("llama4_text", dict(EXPERTS, intermediate_size_mlp=64), "chunked local attention"),
    ],
)
def test_a_feature_in_the_config_is_refused_by_name(zoo, model_type, changes, feature):
    with pytest.raises(ValueError, match=f"does not support {feature}, so it cannot serve"):
        configure(unlisted(zoo, model_type, **changes))


def test_a_feature_in_a_layer_is_refused_by_name(zoo):
    target = unlisted(zoo, "phimoe", attention_bias=True, lm_head_bias=True, **EXPERTS)
    with pytest.raises(ValueError, match="experts with a custom routing function"), engine(target):
        pass


@pytest.mark.skipif(DEVICE in ("cuda", "npu"), reason="on host tensors")
def test_layers_keep_the_options_that_the_kernels_lack():
    register_with_vllm()
    with set_current_vllm_config(VllmConfig()):
        narrow, gemma = RMSNorm(64, var_hidden_size=16), GemmaRMSNorm(64)
        wide, rope = RMSNorm(64, dtype=torch.float32), get_rope(64, 37)
    x, positions = torch.randn(5, 64), torch.arange(5)

    def normed(x, width=64):
        return x * (x[:, :width].square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    torch.testing.assert_close(narrow(x), normed(x, 16))
    torch.testing.assert_close(narrow(x.clone(), x.clone())[0], normed(2 * x, 16))
    assert [y.dtype for y in wide(x.bfloat16(), x.bfloat16())] == [torch.bfloat16] * 2
    gemma.weight.data.normal_()
    gemma.process_weights_after_loading()
    torch.testing.assert_close(gemma(x), normed(x) * (1 + gemma.weight))
    torch.testing.assert_close(rope(positions, x.clone())[0], rope(positions, x, x)[0])


def test_a_checkpoint_without_its_image_processor_serves_text(zoo, plugin_log):
    target = llava(zoo)
    with engine(target, drafted_by(target, 2), batch_sizes=[2]) as llm:
        loaded = worker_of(llm).runner.step.target.model.named_parameters()
        assert {name.split(".")[0] for name, _ in loaded} == {"language_model"}
        assert "serves only text, as its image processor does not load" in plugin_log.text
        # Requests are checked against their own engine, not the one that was configured last.
        EngineArgs(zoo.target(vocab_size=2 * VOCAB).path).create_engine_config()
        with pytest.raises(VLLMValidationError, match="out of the text model's vocabulary"):
            generate(llm, [[1, VOCAB]])
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(10)))
        assert_all_accepted(llm)


def test_a_length_at_ascends_limit_is_lowered(zoo, plugin_log):
    target = zoo.target(max_position_embeddings=2**18)
    length = configure(target, max_model_len=None).model_config.max_model_len
    assert length == (2**18 - 48 if "npu" in DEVICE else 2**18)
    assert ("--max-model-len becomes 262096" in plugin_log.text) == ("npu" in DEVICE)
