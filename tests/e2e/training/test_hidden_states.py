"""`extract_hidden_states` writes the files that speculators trains a head on."""

from functools import partial
from pathlib import Path

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    load_hidden_states,
)
from vllm.exceptions import VLLMValidationError

from tests.helpers.configs import configure
from tests.helpers.engine import EXACT, assert_greedy, engine, greedy, prompts_of, run, stats_of
from tests.helpers.training import two_targets

slow = partial(pytest.param, marks=pytest.mark.slow)


def extracting(*layers):
    return {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(layers)}},
    }


def saving_to(folder, **extra):
    return {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(folder), **extra},
    }


@torch.no_grad()
def inputs_of_layers(module, prompt, layers):
    decoder, found = module.get_decoder(), []
    readers = [*decoder.layers, decoder.norm]
    hooks = [
        readers[i].register_forward_pre_hook(lambda _, x: found.append(x[0][0])) for i in layers
    ]
    module(torch.tensor([prompt]))
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [("qwen3", 1), slow("qwen3", 2), *(slow(x, 1) for x in ("deepseek", "gemma3", "qwen3_5"))],
)
def test_the_files_have_transformers_states(zoo, tmp_path, family, ranks):
    (target, _), prompts = two_targets(zoo, family), prompts_of(1, 6, 280)
    layers = 1, target.module.config.get_text_config().num_hidden_layers
    options = dict(max_num_batched_tokens=64, tensor_parallel_size=ranks)
    with engine(
        target, extracting(*layers), kv_transfer_config=saving_to(tmp_path), **options
    ) as llm:
        for params in (greedy(5), greedy(1, temperature=1.0)):
            results = run(llm, prompts, params)
            for prompt, result in zip(prompts, results, strict=True):
                path = result.kv_transfer_params["hidden_states_path"]
                saved = load_hidden_states(path)
                assert Path(path).parent == tmp_path and saved["token_ids"].tolist() == prompt
                expected = inputs_of_layers(target.module, prompt, layers)
                error = (saved["hidden_states"] - expected).norm() / expected.norm()
                assert error < (1e-4 if EXACT else 0.05)
                if not params.temperature:
                    assert_greedy(target, [prompt], [list(result.outputs[0].token_ids)])
        assert results[2].num_cached_tokens > 0
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"] > 0


def test_a_request_that_cannot_be_saved_fails_alone(zoo, tmp_path):
    def to(path, **more):
        params = {"hidden_states_path": str(path), **more}
        return greedy(1, extra_args={"kv_transfer_params": params})

    (tmp_path / "file").touch()
    transfer = saving_to(tmp_path, allow_custom_save_path=True)
    with engine(zoo.target(), extracting(0), [1], kv_transfer_config=transfer) as llm:
        bad, good = run(llm, prompts_of(4, 4), [to(tmp_path / "file/x"), to(tmp_path / "x")])
        assert "Cannot save" in bad.outputs[0].stop_reason and good.outputs[0].token_ids
        assert load_hidden_states(str(tmp_path / "x"))["hidden_states"].shape == (4, 1, 128)
        with pytest.raises(VLLMValidationError, match="Only a prompt's states"):
            run(llm, prompts_of(4), to(tmp_path / "y", include_output_tokens=True))


def test_a_wrong_line_is_refused(zoo, tmp_path):
    with pytest.raises(ValueError, match="need each other"):
        configure(zoo.target(), speculative_config=extracting(1))
    with pytest.raises(ValueError, match="distinct numbers from 0 to 2"):
        configure(
            zoo.target(), speculative_config=extracting(3), kv_transfer_config=saving_to(tmp_path)
        )
