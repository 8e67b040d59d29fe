"""`load_weights` on the running model, as trainers call it, and what else they change on it."""

import copy
from functools import partial

import pytest
import torch
from vllm.model_executor.model_loader.utils import process_weights_after_loading

from tests.helpers.drafts import assert_best_drafts, watch_drafts
from tests.helpers.engine import drafted_by, engine, generate, greedy, worker_of
from tests.helpers.models import heads
from tests.helpers.models.mtp import make_with_mtp, save_mtp
from tests.helpers.models.quantized import Source, mixed, modelslim
from tests.helpers.models.targets import randomise
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.training import (
    MTP,
    NGRAM,
    PROMPTS,
    assert_refuses,
    assert_serves,
    send,
    stored,
    two_targets,
)
from tests.helpers.w8a8 import assert_matches, small_engine

slow = partial(pytest.param, marks=pytest.mark.slow)


def as_verl_ends_an_update(worker):
    process_weights_after_loading(worker.model_runner.model, worker.model_config, worker.device)


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_5_moe", "glm5", *map(slow, ("gemma3", "qwen3_moe", "gpt_oss"))]
)
def test_all_weights_and_then_a_few(zoo, family):
    old, new = two_targets(zoo, family)
    with engine(old, NGRAM, [2]) as llm:
        generate(llm, PROMPTS)
        graphs = worker_of(llm).runner.launcher.graphs
        send(llm, stored(new))
        llm.collective_rpc(as_verl_ends_an_update)
        assert_serves(llm, new)

        # Parts of fused layers, whose other parts must keep the values of the last update.
        ends = "q_proj.weight", "q_a_proj.weight", "in_proj_z.weight", "input_layernorm.weight"
        few = {name: x for name, x in old.module.named_parameters() if name.endswith(ends)}
        mixture = copy.deepcopy(new.module)
        mixture.load_state_dict(few, strict=False)
        send(llm, {name: x for name, x in stored(old).items() if name.endswith(ends)})
        assert_refuses(llm, "Send the rest, or call reset_prefix_cache()")
        llm.reset_prefix_cache()
        assert_serves(llm, Checkpoint("", mixture))
        assert worker_of(llm).runner.launcher.graphs is graphs


@pytest.mark.parametrize(
    "family", ["deepseek", *map(slow, ("glm5", "glm4_moe", "hy3", "mixtral", "minimax_m2"))]
)
def test_experts_as_transformers_holds_them(zoo, family):
    """Its files have other names, and a tensor for each expert."""
    old, new = two_targets(zoo, family)
    with engine(old, NGRAM, [2]) as llm:
        send(llm, new.module.state_dict())
        assert_serves(llm, new)


def test_a_quantized_model_takes_whole_layers(zoo):
    old, new = (modelslim(Source(zoo, zoo.target("deepseek", seed=n)), mixed) for n in (0, 1))
    with small_engine(old, NGRAM) as llm:
        send(llm, {name: x for name, x in stored(new).items() if "0.self_attn.o_proj" in name})
        llm.reset_prefix_cache()
        assert_refuses(llm, "Send a quantized decoder layer whole")
        send(llm, stored(new))
        assert_matches(llm, new)


def test_after_a_failed_update_only_a_complete_one_helps(zoo):
    old, new = two_targets(zoo, "llama")
    tensors, name = stored(new), "model.layers.1.mlp.down_proj.weight"
    with engine(old, drafted_by(zoo.noisy(), 2), [2]) as llm:
        with pytest.raises(ValueError, match=r"embed_tokens.weight, of shape \[999, 128\]"):
            send(llm, {"model.embed_tokens.weight": torch.zeros(999, 128)})
        with pytest.raises(ValueError, match="merge_and_unload"):
            send(llm, {"base_model.model.lm_head.weight": torch.zeros(1)})
        with pytest.raises(ValueError, match="VLLM_ENABLE_V1_MULTIPROCESSING=0"):
            llm.collective_rpc("reload_weights", args=([["a", ["float32", [1], b"1234"]]],))
        with pytest.raises(ValueError, match="no module or parameter named"):
            send(llm, {"model.nothing.weight": tensors[name]})
        assert_refuses(llm, "A weight update failed")
        assert "failed" in llm.collective_rpc("probe_forward")[0]
        send(llm, {name: tensors[name]})
        llm.reset_prefix_cache()
        assert_refuses(llm, "The update lacks")
        send(llm, tensors | {name: tensors[name] * torch.nan})
        assert_refuses(llm, "NaN in the weight of model.layers.1.mlp.down_proj")
        send(llm, tensors)
        assert_serves(llm, new)


def test_a_head_takes_new_weights_and_follows_the_embedding(zoo):
    old, new = two_targets(zoo, "llama")
    head = heads.original_eagle(zoo, old, bias=False)
    with engine(old, drafted_by(head, 2, "eagle"), [2]) as llm:
        send(llm, stored(new))
        retrained = randomise(copy.deepcopy(head.module), seed=9)
        send(llm, heads.tensors_of(retrained, "layers.0"), drafter=True)
        assert_serves(llm, new)
        drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
        assert_best_drafts(drafts, partial(retrained.drafts, new.module), 2)

        send(llm, {"embed_tokens.weight": old.module.model.embed_tokens.weight}, drafter=True)
        llm.reset_prefix_cache()
        assert_refuses(llm, "shares model.embed_tokens.weight with its target")


@pytest.mark.parametrize("family", ["deepseek", slow("glm4_moe")])
def test_an_mtp_module_takes_its_share_of_all_tensors(zoo, family):
    """verl gives each tensor to both models."""
    target, mtp = make_with_mtp(family)
    new = save_mtp(zoo, randomise(target, 1), randomise(mtp, 2))
    with engine(zoo.with_mtp(family)[0], MTP, [2], load_format="dummy") as llm:
        send(llm, stored(new))
        send(llm, stored(new), drafter=True)
        assert_serves(llm, new)
        drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
        assert_best_drafts(drafts, partial(mtp.drafts, new.module), 2)


def test_other_changes_reach_the_graphs_or_are_refused(zoo):
    target = zoo.target()
    with engine(target, NGRAM, [2]) as llm:
        model = worker_of(llm).model_runner.model
        assert_serves(llm, target)
        plain = model.compute_logits

        def masked(hidden):
            logits = plain(hidden)
            logits[..., 20:] = -torch.inf
            return logits

        model.compute_logits = masked
        assert max(generate(llm, PROMPTS, greedy(12, temperature=1.0))[1]) < 20
        del model.compute_logits
        hook = model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * 0)
        without = copy.deepcopy(target.module)
        without.model.layers[0].mlp.down_proj.weight.data.zero_()
        assert_serves(llm, Checkpoint("", without))
        hook.remove()
        assert_serves(llm, target)

        layer = model.model.layers[0].mlp.down_proj
        with pytest.raises(ValueError, match="load_weights"):
            layer.weight.data.zero_()
        layer.weight = torch.nn.Parameter(torch.zeros(128, 192))
        assert_refuses(llm, "down_proj.weight was replaced")


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3", "model.embed_tokens.weight"),  # It is the output layer too.
        ("gemma3", "model.norm.weight"),
        ("qwen3_5_text", "model.layers.0.linear_attn.A_log"),
    ],
)
def test_a_write_that_the_graphs_would_miss_is_refused_until_it_is_loaded(zoo, family, name):
    target = zoo.with_mtp(family)[0] if "A_log" in name else zoo.target(family)
    changed = copy.deepcopy(target.module)
    new = changed.get_parameter(name).data.mul_(-1.5)
    with engine(target, NGRAM, [2]) as llm:
        worker_of(llm).model_runner.model.get_parameter(name).data[: len(new)] = new
        assert_refuses(llm, f"{name} was overwritten")
        send(llm, {name: new})
        llm.reset_prefix_cache()
        assert_serves(llm, Checkpoint("", changed))
