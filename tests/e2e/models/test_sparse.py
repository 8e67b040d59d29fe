"""DeepSeek-V3.2 and GLM-5, on texts that are several times as long as a selection."""

import copy
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from vllm import EngineArgs, SamplingParams

from tests.helpers import w8a8
from tests.helpers.drafts import (
    assert_best_drafts,
    assert_drafts_match,
    forced_acceptance,
    watch_drafts,
)
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    EXACT,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_of,
    prompts_of,
    run,
    stats_of,
    worker_of,
)
from tests.helpers.models import quantized
from tests.helpers.models.mtp import drafts_selecting_once
from tests.helpers.models.targets import FEW_KEYS, YARN, make_target
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.oracle import assert_sampled
from tests.helpers.real_files.checks import logprob_errors
from tests.helpers.real_files.sources import FILES, recorded
from tests.helpers.w8a8 import small_engine
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.layers.attention.sparse import SparseLatentAttention
from vllm_npu_spec.ops import sparse
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.tools import sim

slow = partial(pytest.param, marks=pytest.mark.slow)
on_ascend = pytest.mark.skipif("npu" not in DEVICE, reason="a limit of Ascend's operators")
K = 3
MTP = {"method": "mtp", "num_speculative_tokens": K}
# One starts below a selection and outgrows it. One takes several chunks, and more than a block.
PROMPTS = prompts_of(FEW_KEYS - 5, 2 * FEW_KEYS + 1, BLOCK + 41)
OPTIONS = dict(batch_sizes=[4], max_num_batched_tokens=64, max_num_seqs=4)


def assert_matches(llm, target, tokens=12, **options):
    """Logprobs too, since one wrong key among those selected seldom changes a token."""
    params = greedy(tokens, logprobs=0, **options)
    for prompt, result in zip(PROMPTS, run(llm, PROMPTS, params), strict=True):
        output = result.outputs[0]
        ids = list(output.token_ids)
        assert_sampled(target, prompt, ids, params)
        found = torch.tensor([row[i].logprob for i, row in zip(ids, output.logprobs, strict=True)])
        want = logits_of(target.module, prompt, ids).log_softmax(-1)[range(tokens), ids]
        assert (found - want).abs().max() < 2e-4 or not EXACT


def config_of(checkpoint, spec=None, **options):
    arguments = EngineArgs(checkpoint.path, speculative_config=copy.copy(spec), **options)
    return arguments.create_engine_config()


def assert_every_count_was_accepted(llm):
    assert {step.accepted for step in llm.steps} == set(range(K + 1))


@pytest.mark.parametrize(
    ("family", "eager"),
    [("deepseek_v32", False), slow("deepseek_v32", True), slow("glm5", False), ("glm5", True)],
)
def test_transformers_tokens_after_every_accepted_count(zoo, family, eager):
    """With two tokens to choose from, a lookup is right about half of the time."""
    target = zoo.target(family)
    spec = {"method": "ngram", "num_speculative_tokens": K, "prompt_lookup_max": 2}
    with engine(target, spec | {"prompt_lookup_min": 1}, **OPTIONS, enforce_eager=eager) as llm:
        assert_matches(llm, target)
        assert_matches(llm, target, 24, allowed_token_ids=[7, 9], temperature=2.0, seed=3)
        assert_every_count_was_accepted(llm)
        stats = stats_of(llm)
    assert eager or stats["replays"] == stats["decode_steps"] > 0


def record_selections(monkeypatch):
    """For each layer with an indexer, [position, FEW_KEYS]: what its one request last selected."""
    tables, select = {}, SparseLatentAttention._select

    def recording(layer, shared, positions, *states):
        selection = select(layer, shared, positions, *states)
        if layer not in tables:  # in the run before the first capture
            tables[layer] = selection.new_zeros((320, FEW_KEYS))
        tables[layer].index_copy_(0, positions.long(), selection)
        return selection

    monkeypatch.setattr(SparseLatentAttention, "_select", recording)
    return tables


@pytest.mark.parametrize("family", ["glm5", slow("deepseek_v32")])
def test_in_bfloat16_only_near_ties_between_keys_change_the_text(zoo, monkeypatch, family):
    """The reference attends to the keys that the engine selected, which must be nearly its own."""
    target, tables = zoo.target(family, index_topk=FEW_KEYS), record_selections(monkeypatch)
    prompts, shared_keys = prompts_of(BLOCK + 9), []

    def follow(table, indexer, inputs, own):
        own = own[0, FEW_KEYS:]
        theirs = table.cpu()[FEW_KEYS : FEW_KEYS + len(own)]
        shared_keys.append((theirs[:, :, None] == own[:, None]).any(-1).sum(-1))
        own.copy_(theirs)

    ngram = {"method": "ngram", "num_speculative_tokens": K}
    with engine(target, ngram, [1], dtype="bfloat16", max_num_batched_tokens=64) as llm:
        outputs = generate(llm, prompts, greedy(24))
        assert stats_of(llm)["replays"] > 0
    indexers = filter(None, (layer.self_attn.indexer for layer in target.module.model.layers))
    with ExitStack() as hooks:
        for indexer, table in zip(indexers, tables.values(), strict=True):
            hooks.enter_context(indexer.register_forward_hook(partial(follow, table)))
        assert_greedy(target, prompts, outputs, exact=False)
    assert all(layer.min() >= FEW_KEYS - 2 for layer in shared_keys)


@pytest.mark.parametrize(
    ("family", "once", "eager"),
    [
        ("glm5", True, False),
        slow("glm5", False, True),
        slow("deepseek_v32", False, False),
        slow("deepseek_v32", True, True),
    ],
)
def test_mtp_drafts_equal_a_cache_free_reference(zoo, family, once, eager):
    """GLM-5.2 asks in its config to select only once. For another model, the user may."""
    sharing, is_glm = {"index_share_for_mtp_iteration": once}, family == "glm5"
    target, mtp = zoo.with_mtp(family, **(sharing if is_glm else {}))
    spec = MTP | forced_acceptance(K) | ({} if is_glm else sharing)
    with engine(target, spec, **OPTIONS, enforce_eager=eager) as llm:
        histories = watch_drafts(llm, PROMPTS[:2], greedy(20, seed=1))
    ways = {False: mtp.drafts, True: partial(drafts_selecting_once, mtp)}
    assert_drafts_match(histories, partial(ways[once], target.module), K)
    if EXACT:  # where the models select few keys
        assert any(
            drafts != ways[not once](target.module, text, K) for text, drafts in histories[1]
        )


@pytest.mark.slow
def test_a_trained_mtp_module_on_two_ranks_with_expert_parallelism(zoo):
    target, mtp = zoo.with_mtp("glm5", True)
    with engine(target, MTP, **OPTIONS, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert_matches(llm, target)
        histories, prompts = watch_drafts(llm, PROMPTS[:1], greedy(12)), prompts_of(*[2] * 8)
        assert_greedy(target, prompts, generate(llm, prompts, greedy(24)))
        assert_every_count_was_accepted(llm)
        for stats in llm.collective_rpc("graph_stats"):
            assert stats["replays"] == stats["decode_steps"] > 0
    assert_best_drafts(histories, partial(mtp.drafts, target.module), K)


@pytest.mark.skipif(DEVICE != "npu-sim", reason="counts the rig's calls")
def test_a_replay_needs_no_task_update_and_no_slack_rows(zoo, monkeypatch):
    import torch_npu

    rows, attend = set(), torch_npu.npu_sparse_flash_attention

    def counting(query, *args, **options):
        rows.add(len(query))
        return attend(query, *args, **options)

    monkeypatch.setattr(torch_npu, "npu_sparse_flash_attention", counting)
    target, _ = zoo.with_mtp("deepseek_v32")
    before = sim.stats()
    with engine(target, MTP, batch_sizes=[1], max_num_seqs=1) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        assert rows == {K + 1, 1}  # as captured: the verification, and the later draft passes
        assert_greedy(target, PROMPTS[:1], generate(llm, PROMPTS[:1], greedy(10)))
        stats, after = stats_of(llm), sim.stats()
    assert after["replays"] - before["replays"] >= stats["replays"] == stats["decode_steps"] > 0
    assert after["task_updates"] == before["task_updates"]
    dense = "npu_fused_infer_attention_score_v2"
    assert after["calls"].get(dense) == before["calls"].get(dense)


@on_ascend
def test_only_a_dense_drafter_can_make_each_step_wait(zoo):
    target, ngram = zoo.target("glm5"), {"method": "ngram_gpu", "num_speculative_tokens": 12}
    assert not Decisions.of(config_of(target, ngram)).waits
    dense = drafted_by(zoo.target("deepseek_v2"), 12)
    assert Decisions.of(config_of(target, dense)).waits


@pytest.mark.skipif(DEVICE != "cpu", reason="needs the CPU's strict capture")
def test_the_plain_path_of_cuda_in_a_graph_and_in_pieces(zoo, monkeypatch):
    from vllm_npu_spec.devices.cpu.kernels import CpuKernels

    monkeypatch.setattr(CpuKernels, "plan_sparse", Kernels.plan_sparse)
    monkeypatch.setattr(sparse, "WORKING_SET", 150_000)  # two decodes, or a part of a prefill
    target, _ = zoo.with_mtp("glm5")
    with engine(target, MTP, **OPTIONS) as llm:
        assert_matches(llm, target)
        assert stats_of(llm)["replays"] > 0


@pytest.mark.slow
def test_sampling_with_yarn_plain_operators_and_the_prefix_cache(zoo):
    target = zoo.save(make_target("deepseek_v32", rope_parameters=YARN))
    params = SamplingParams(temperature=1.0, top_p=0.9, seed=5, max_tokens=12, ignore_eos=True)
    with engine(target, **OPTIONS, additional_config={"npu_spec": {"fused": False}}) as llm:
        assert_matches(llm, target)
        (result,) = run(llm, PROMPTS[2:], params)
    assert result.num_cached_tokens >= BLOCK
    assert_sampled(target, PROMPTS[2], list(result.outputs[0].token_ids), params)


@pytest.mark.slow
def test_an_override_lets_layers_reuse_a_selection_and_drops_their_cache(zoo):
    """The checkpoint has an indexer in every layer, as GLM-5.1 does."""
    whole = zoo.target("glm5", indexer_types=None)
    reference = make_target("glm5", indexer_types=None, index_topk_freq=4)
    reference.load_state_dict(whole.module.state_dict(), strict=False)
    overrides = {"use_index_cache": True, "index_topk_freq": 4}
    with engine(whole, **OPTIONS, enforce_eager=True, hf_overrides=overrides) as llm:
        assert_matches(llm, Checkpoint(whole.path, reference))
        widths = [pages.shape[-1] for pages in worker_of(llm).cache.lanes]
    assert sorted(widths) == [64] * 3 + [128] * 2 + [512] * 3


def test_modelslims_export_of_glm5_with_its_rotated_mtp_module():
    name = "glm5-msmodelslim"
    text, want = (recorded(name)[key] for key in ("text", "first_drafts"))
    with small_engine(str(FILES / name), MTP, async_scheduling=False) as llm:
        assert logprob_errors(llm, name, "original").median() < 0.25
        agreed = []
        for length in range(24, len(text)):
            forced = greedy(2, allowed_token_ids=[text[length - 1]])
            (((seen, drafts), *_),) = watch_drafts(llm, [text[: length - 1]], forced)
            assert seen == text[:length]
            agreed.append(drafts[0] == want[length - 2])
    assert sum(agreed) >= 0.75 * len(agreed)  # with the float model's, from before the rotation


@pytest.mark.slow
def test_w8a8_that_includes_the_whole_indexer(zoo):
    """As llm-compressor leaves it, unless its recipe ignores those layers."""
    source = quantized.Source(zoo, *zoo.with_mtp("deepseek_v32"))
    target = quantized.compressed_tensors(source, quantized.group(["Linear"]))
    for name, layer in source.linears.items():
        if name.endswith(("wk", "weights_proj")):  # These are served in float.
            weight = source.tensors[f"{name}.weight"] * source.tensors[f"{name}.weight_scale"]
            layer.forward = partial(torch.nn.functional.linear, weight=weight)
    with small_engine(target, MTP) as llm:
        w8a8.assert_matches(llm, target)
        w8a8.assert_drafts_are_best(llm, partial(target.mtp.drafts, target.module), K)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"tensor_parallel_size": 2, "decode_context_parallel_size": 2},
            "sparse attention.*Drop --decode-context-parallel-size",
        ),
        ({"hf_overrides": {"index_topk_pattern": "SFF"}}, "first layer"),
        pytest.param({"hf_overrides": {"index_topk": 2049}}, "index_topk", marks=on_ascend),
        pytest.param({"hf_overrides": {"index_head_dim": 96}}, "indexer", marks=on_ascend),
    ],
)
def test_refusals(zoo, options, message):
    with pytest.raises(ValueError, match=message):
        config_of(zoo.target("glm5"), **options)
