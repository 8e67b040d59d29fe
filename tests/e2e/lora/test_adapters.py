"""Several adapters and the base model share a batch and a replay, and each gives PEFT's tokens."""

import json
import shutil
from functools import partial
from pathlib import Path

import httpx
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from tests.helpers.adapters import Adapted, adapt, run_adapted
from tests.helpers.data_parallel import DP, EP, flags_for
from tests.helpers.engine import (
    EXACT,
    EXACT_BY_DEFAULT,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    greedy,
    prompts_of,
    stats_of,
)
from tests.helpers.models import heads
from tests.helpers.models.hybrid import HYBRIDS
from tests.helpers.models.quantized import Source, modelslim
from tests.helpers.models.targets import FAMILIES
from tests.helpers.oracle import assert_sampled
from tests.helpers.server import serve
from tests.helpers.training import NGRAM, two_targets

slow = partial(pytest.param, marks=pytest.mark.slow)
QUICK = "llama", "deepseek", "qwen3_5"
OTHERS = [x for x in (*FAMILIES, *HYBRIDS, "kimi_k25", "gemma3_vision") if x not in QUICK]
lora_engine = partial(
    engine, batch_sizes=[4, 8], enable_lora=True, max_loras=2, max_num_batched_tokens=64
)


def assert_adapted(llm, adapted, prompts, exact=None):
    exact = llm.exact if exact is None else exact
    params = [greedy(10, temperature=n % 2, seed=n) for n in range(len(prompts))]
    results = run_adapted(llm, prompts, adapted, params)
    for each, prompt, result, own in zip(adapted, prompts, results, params, strict=True):
        tokens = list(result.outputs[0].token_ids)
        assert len(tokens) == 10, result.outputs[0].stop_reason
        assert_sampled(each.checkpoint, prompt, tokens, own, exact=exact)
    return results


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in QUICK),
        *(slow(family, {}) for family in OTHERS),
        slow("qwen2", dict(tensor_parallel_size=2)),  # Both ranks hold its one KV head.
        slow("qwen3_5", dict(tensor_parallel_size=2)),
        slow("deepseek", dict(tensor_parallel_size=2, decode_context_parallel_size=2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_in_one_batch(zoo, family, options):
    target, _ = two_targets(zoo, family)
    base, one = Adapted(None, target), adapt(zoo, target, 1)
    two = adapt(zoo, target, 2, rank=16, use_rslora=True, lora_alpha=6)
    shards = options.get("decode_context_parallel_size", 1)  # They make a block longer.
    (long,), short = prompts_of(140 * shards), prompts_of(2, 7, 30, seed=1)
    with lora_engine(target, NGRAM, **options) as llm:
        results = assert_adapted(llm, [one, two, base, two, one], [*short, long, long[::-1]])
        assert len({tuple(result.outputs[0].token_ids) for result in results}) == 5
        cached = [r.num_cached_tokens for r in assert_adapted(llm, [one, two, base], [long] * 3)]
        assert cached[0] == cached[2] == 0 < cached[1]
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"] > 0


def test_more_adapters_than_slots_and_a_drafter(zoo):
    target = zoo.target()
    few = dict(target_modules=["q_proj", "v_proj"], rank_pattern={"v_proj": 4}, lora_alpha=2)
    adapted = [adapt(zoo, target, seed, **(few if seed else {})) for seed in range(4)]
    with lora_engine(target, drafted_by(target, 2)) as llm:
        assert_adapted(llm, adapted * 2, prompts_of(*range(3, 11)))
        verified, accepted = counters(llm)
        assert 0 < sum(accepted) < sum(verified)  # The drafter is the base model.
        core, last = llm.llm_engine, adapted[0].request.lora_int_id
        assert core.add_lora(adapted[0].request) and core.pin_lora(last)
        llm.sleep(1)
        assert core.add_lora(adapted[1].request)
        llm.wake_up()
        assert_adapted(llm, adapted[::-1], prompts_of(3, 4, 5, 6))
        assert last in core.list_loras() and len(core.list_loras()) == 2
        assert core.remove_lora(last) and last not in core.list_loras()


def test_other_files_under_a_name_or_an_id_get_no_stale_prefix(zoo):
    target, prompts = zoo.target(), prompts_of(140)
    one, two, three = (adapt(zoo, target, seed) for seed in range(3))
    with lora_engine(target, NGRAM, max_loras=1) as llm:
        assert_adapted(llm, [one], prompts)
        shutil.copytree(two.checkpoint.path, one.checkpoint.path, dirs_exist_ok=True)
        llm.llm_engine.add_lora(one.request)
        same_id = LoRARequest(
            "other", one.request.lora_int_id, three.checkpoint.path, load_inplace=True
        )
        both = Adapted(one.request, two.checkpoint), Adapted(same_id, three.checkpoint)
        assert_adapted(llm, both, prompts * 2)


def test_on_a_quantized_base(zoo):
    source = zoo.target()
    target = modelslim(Source(zoo, source), lambda name: "W8A8_DYNAMIC")
    request, adapted = adapt(zoo, source, 1)
    for name, layer in adapted.module.base_model.model.named_modules():
        if hasattr(layer, "lora_A"):
            layer.base_layer = target.module.get_submodule(name)
    both = Adapted(request, adapted), Adapted(None, target)
    with lora_engine(target, NGRAM) as llm:
        assert_adapted(llm, both * 2, prompts_of(3, 9, 20, 5), exact=False)


def test_a_bad_adapter_fails_only_its_own_request(zoo, tmp_path):
    target, (prompt,) = zoo.target("qwen3_moe"), prompts_of(140)
    good = adapt(zoo, target, 1)

    def damaged(name, change):
        folder = shutil.copytree(good.checkpoint.path, tmp_path / name)
        change(folder / "adapter_model.safetensors")
        return LoRARequest(name, 1000 + len(name), str(folder))

    def with_nans(file):
        save_file({name: x * torch.nan for name, x in load_file(file).items()}, file)

    mended = damaged("missing", Path.unlink)
    faults = {
        "No such file": mended,
        "header": damaged("cut", lambda file: file.write_bytes(file.read_bytes()[:100])),
        "not finite": damaged("nans", with_nans),
        "greater than max_lora_rank": adapt(zoo, target, 1, rank=32).request,
        "DoRA": adapt(zoo, target, 1, use_dora=True).request,
        "the embedding": adapt(zoo, target, 1, target_modules=["embed_tokens"]).request,
        "routed experts": adapt(zoo, target, 1, target_parameters=["experts.down_proj"]).request,
        "trained on this model": adapt(zoo, zoo.target("qwen3_moe", head_dim=32), 1).request,
        "which the model lacks": adapt(zoo, zoo.target("qwen3"), 1).request,
    }
    with lora_engine(target, NGRAM) as llm:
        for words, request in faults.items():
            bad, other = run_adapted(llm, [prompt] * 2, [Adapted(request, None), good], greedy(4))
            assert words in bad.outputs[0].stop_reason and not bad.outputs[0].token_ids
            assert_greedy(good.checkpoint, [prompt], [list(other.outputs[0].token_ids)])
        shutil.copytree(good.checkpoint.path, mended.lora_path, dirs_exist_ok=True)
        assert_adapted(llm, [Adapted(mended, good.checkpoint)], [prompt])


def assert_answers(server, name, checkpoint, exact):
    (prompt,) = prompts_of(9)
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = server.client.completions.create(
        model=name, prompt=prompt, max_tokens=8, temperature=0, extra_body=extra
    )
    assert_greedy(checkpoint, [prompt], [reply.choices[0].token_ids], exact)


@pytest.mark.slow
def test_loading_and_unloading_under_default_flags(zoo, tmp_path):
    target = zoo.target("qwen3", num_hidden_layers=4)
    (_, one), (_, two) = (adapt(zoo, target, seed) for seed in (1, 2))
    spec = json.dumps(drafted_by(heads.speculators(zoo, target), 3, "eagle3"))
    flags = "--speculative-config", spec, "--enable-lora", "--lora-modules", f"one={one.path}"
    with serve(
        tmp_path, target.path, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    ) as server:
        answers = partial(assert_answers, server, exact=EXACT_BY_DEFAULT)

        def post(verb, **body):
            return httpx.post(f"{server.url}/v1/{verb}_lora_adapter", json=body, timeout=60)

        assert "Cannot load" in post("load", lora_name="two", lora_path=str(tmp_path)).text
        post("load", lora_name="two", lora_path=two.path).raise_for_status()
        for name, checkpoint in (("two", two), ("one", one), (target.path, target)):
            answers(name, checkpoint)
        post("load", lora_name="one", lora_path=two.path, load_inplace=True).raise_for_status()
        answers("one", two)
        post("unload", lora_name="two").raise_for_status()
        with pytest.raises(openai.NotFoundError):
            answers("two", two)
        assert "replayed" in server.steps()


@pytest.mark.slow
def test_beside_experts_whose_ranks_share_out_the_tokens(zoo, tmp_path):
    target = zoo.target("deepseek")
    _, one = adapt(zoo, target, 1)
    flags = (
        *DP,
        *EP,
        "--tensor-parallel-size",
        2,
        "--enable-lora",
        "--lora-modules",
        f"one={one.path}",
    )
    with serve(tmp_path, *flags_for(target, NGRAM), *flags) as server:
        assert_answers(server, "one", one, EXACT)
        assert_answers(server, "tiny", target, EXACT)
