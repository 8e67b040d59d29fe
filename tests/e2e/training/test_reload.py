"""After `reload_weights`, the graphs that were captured before give the new checkpoint's tokens."""

from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers.drafts import assert_best_drafts, submit, watch_drafts
from tests.helpers.engine import (
    DEVICE,
    EXACT,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    run,
    stats_of,
    worker_of,
)
from tests.helpers.models import heads
from tests.helpers.models.mtp import make_with_mtp, save_mtp
from tests.helpers.models.quantized import Source, edit_json, mixed, modelslim
from tests.helpers.models.targets import make_target, randomise
from tests.helpers.training import MTP, NGRAM, PROMPTS, assert_serves
from tests.helpers.w8a8 import assert_matches, small_engine
from vllm_npu_spec.loading.refill import named_weights

slow = partial(pytest.param, marks=pytest.mark.slow)


def reload(llm, checkpoint):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint.path})


def held_by_graphs(llm):
    worker = worker_of(llm)
    addresses = {name: x.data_ptr() for name, x in named_weights(worker.get_model())}
    return worker.runner.launcher.graphs, addresses


@pytest.mark.parametrize(
    "family", ["qwen3", slow("gemma3"), slow("qwen3_moe"), slow("minimax_m2"), slow("kimi_k25")]
)
def test_a_head_that_shares_the_embedding_follows_its_target(zoo, family):
    old, new = (zoo.target(family, seed=seed) for seed in (0, 1))
    head = heads.original_eagle(zoo, old, bias=False) if family == "qwen3" else None
    with engine(old, drafted_by(head, 2, "eagle") if head else NGRAM, [2]) as llm:
        assert_serves(llm, old)
        before = held_by_graphs(llm)
        reload(llm, new)
        assert_serves(llm, new)
        assert held_by_graphs(llm) == before
        if head:
            drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
            assert_best_drafts(drafts, partial(head.module.drafts, new.module), 2)


@pytest.mark.parametrize("family", [slow("deepseek"), "glm5", slow("glm4_moe")])
def test_an_mtp_module_is_reloaded_with_its_target(zoo, family):
    target, mtp = make_with_mtp(family)
    new = save_mtp(zoo, randomise(target, 1), randomise(mtp, 2))
    with engine(zoo.with_mtp(family)[0], MTP, [2]) as llm:
        generate(llm, PROMPTS)
        before = held_by_graphs(llm)
        reload(llm, new)
        assert_serves(llm, new)
        assert held_by_graphs(llm) == before
        drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
        assert_best_drafts(drafts, partial(mtp.drafts, new.module), 2)


@pytest.mark.slow
def test_a_hybrid_started_on_dummy_weights(zoo):
    target, mtp = zoo.with_mtp("qwen3_5_moe")
    with engine(target, MTP, [2], load_format="dummy") as llm:
        llm.collective_rpc("reload_weights")
        assert_serves(llm, target)
        drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
        assert_best_drafts(drafts, partial(mtp.drafts, target.module), 2)


@pytest.mark.parametrize("family", ["deepseek", slow("llama")])
def test_w8a8(zoo, family):
    old, new = (modelslim(Source(zoo, zoo.target(family, seed=n)), mixed) for n in (0, 1))
    with small_engine(old, NGRAM) as llm:
        before = held_by_graphs(llm)
        reload(llm, new)
        assert_matches(llm, new)
        assert held_by_graphs(llm) == before


def test_running_requests_and_cached_prefixes_start_over(zoo):
    old, new, prompt = zoo.target(), zoo.target(seed=1), PROMPTS[1]
    with engine(old, drafted_by(zoo.noisy(), 2), [2], async_scheduling=False) as llm:
        submit(llm, prompt, greedy(24))
        for _ in range(3):
            (result,) = llm.llm_engine.step()
        cut = len(result.outputs[0].token_ids)
        tensors = load_file(Path(new.path, "model.safetensors"))
        llm.collective_rpc("reload_weights", args=(tensors.items(),))
        while llm.llm_engine.has_unfinished_requests():
            result = (llm.llm_engine.step() or [result])[0]
        tokens = list(result.outputs[0].token_ids)
        assert_greedy(old, [prompt], [tokens[:cut]])
        assert_greedy(new, [prompt + tokens[:cut]], [tokens[cut:]])
        assert len(tokens) == 24

        # A caller who resets the cache, as trainers do, loses no step.
        reload(llm, old)
        llm.reset_prefix_cache()
        steps = stats_of(llm)["prefill_steps"]
        assert run(llm, [prompt])[0].num_cached_tokens == 0
        assert stats_of(llm)["prefill_steps"] == steps + 1


def test_a_bad_checkpoint_changes_nothing(zoo, tmp_path):
    old = zoo.target()
    partial_one, other_rope = (zoo.save(make_target("llama", seed=1)) for _ in range(2))
    file = Path(partial_one.path, "model.safetensors")
    tensors = load_file(file)
    del tensors["model.layers.1.self_attn.v_proj.weight"]
    save_file(tensors, file)
    edit_json(
        other_rope, "config.json", rope_parameters={"rope_theta": 5.0, "rope_type": "default"}
    )
    faults = {
        partial_one.path: "lacks weights: model.layers.1.self_attn.qkv_proj",
        other_rope.path: "Its config has rope_parameters",
        zoo.target("qwen3").path: "Its config has",
        modelslim(Source(zoo, old), mixed).path: "so the weights stay",
        str(tmp_path): "so the weights stay",
    }
    with engine(old, NGRAM, [2]) as llm:
        for path, words in faults.items():
            with pytest.raises(ValueError, match=words):
                llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        assert_serves(llm, old)


@pytest.mark.skipif(DEVICE != "cpu" or not EXACT, reason="only the CPU packs by the values")
def test_weights_that_need_another_form_get_new_graphs(zoo):
    module = make_target("llama", seed=1)
    with torch.no_grad():
        module.lm_head.weight *= 1.001  # no longer exact in bfloat16
    with engine(zoo.target(), NGRAM, [2]) as llm:
        graphs, _ = held_by_graphs(llm)
        reload(llm, new := zoo.save(module))
        assert_serves(llm, new)
        assert held_by_graphs(llm)[0] is not graphs


@pytest.mark.slow
def test_on_two_ranks(zoo, tmp_path):
    old, new = (zoo.target("qwen3_moe", seed=seed) for seed in (0, 1))
    with engine(old, NGRAM, [2], tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        generate(llm, PROMPTS)
        with pytest.raises(RuntimeError, match="so the weights stay"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
        reload(llm, new)
        assert_serves(llm, new)
