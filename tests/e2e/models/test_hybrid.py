"""Qwen3.5 and Qwen3-Next: recurrent state through rollback, chunks, preemption and changes of K."""

import shutil
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs, SamplingParams

from tests.helpers.drafts import assert_drafts_match, forced_acceptance, watch_drafts
from tests.helpers.engine import (
    BLOCK,
    EXACT,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_of,
    prompts_of,
    stats_of,
    worker_of,
)
from tests.helpers.margins import assert_no_gaps, gaps_to_best
from tests.helpers.models import heads
from tests.helpers.models.hybrid import RECIPES, hybrid_with_mtp, quantized_hybrid
from tests.helpers.oracle import assert_sampled
from tests.helpers.w8a8 import assert_drafts_are_best, assert_matches, small_engine
from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting

slow = pytest.mark.slow
EAGER = {"enforce_eager": True}
EP = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
PLAIN = {"additional_config": {"npu_spec": {"fused": False}}}


def mtp(k, **more):
    return {"method": "mtp", "num_speculative_tokens": k, **more}


def assert_steps_end_in_the_targets_token(llm, exact=EXACT):
    """Under forced acceptance, only a step's last token is the target's. It rests on the state."""
    texts = [step.text + step.tokens for step in llm.steps]

    def gaps_of(text, ends):
        return gaps_to_best(logits_of(llm.checkpoint.module, text[:1], text[1:]), text[1:])[ends]

    assert texts
    while texts:  # One pass of the reference for each request
        whole = max(texts, key=len)
        own = [text for text in texts if text == whole[: len(text)]]
        assert_no_gaps(gaps_of(whole, [len(text) - 2 for text in own]), exact)
        texts = [text for text in texts if text not in own]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("qwen3_5", {}, id="dense"),
        pytest.param("qwen3_next", {}, id="next", marks=slow),
        pytest.param("qwen3_5_moe", {}, id="moe", marks=slow),
        pytest.param("qwen3_5", EAGER, id="dense-eager", marks=slow),
        pytest.param("qwen3_next", EAGER, id="next-eager", marks=slow),
        pytest.param("qwen3_5_moe", EAGER, id="moe-eager", marks=slow),
        pytest.param("qwen3_5_text", PLAIN, id="text-plain", marks=slow),
        pytest.param("qwen3_5_moe", EP, id="moe-ep", marks=slow),
        pytest.param("qwen3_next", EP, id="next-ep", marks=slow),
    ],
)
def test_the_state_rolls_back_after_every_accepted_count(zoo, family, options):
    """Prompts of one token, of one slot and of several chunks, on three rows and with padding."""
    target, module = hybrid_with_mtp(zoo, family)
    limits = dict(batch_sizes=[3], max_num_seqs=3, max_num_batched_tokens=80)
    with engine(target, mtp(3, **forced_acceptance(3)), **limits, **options) as llm:
        histories = watch_drafts(llm, prompts_of(1, 100, 6, 3), greedy(14))
        assert_steps_end_in_the_targets_token(llm)
        if options is not EAGER:
            stats = stats_of(llm)
            assert stats["replays"] == stats["decode_steps"] > 0 < stats["prefill_replays"]
            assert stats["batch_sizes"] == [3]
    assert_drafts_match(histories, partial(module.drafts, target.module), 3)


def test_changes_of_k_and_preemption_keep_the_state(zoo, monkeypatch):
    choices = cycle([4, 4, 0, 4, 1, 4, 0, 0, 1, 1])
    monkeypatch.setattr(AdaptiveDrafting, "choose", lambda *args, **kwargs: next(choices))
    target, _ = hybrid_with_mtp(zoo, "qwen3_5")
    options = dict(max_model_len=2 * BLOCK - 8, num_gpu_blocks_override=4, batch_sizes=[2])
    options["additional_config"] = {"npu_spec": {"adaptive": True}}
    with engine(target, mtp(4, **forced_acceptance(4)), **options) as llm:
        generate(llm, prompts_of(BLOCK - 9, BLOCK - 7), greedy(22))
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0
        assert {step.verified for step in llm.steps} == {1, 4}
        assert_steps_end_in_the_targets_token(llm)


def test_default_flags_sample_the_targets_text_and_a_nan_harms_no_later_request(zoo, plugin_log):
    target, _ = hybrid_with_mtp(zoo, "qwen3_5", tie_word_embeddings=True)
    prompts = prompts_of(2, 70)
    params = SamplingParams(temperature=0.9, top_k=20, seed=5, max_tokens=12, ignore_eos=True)
    with engine(target, batch_sizes=[2], enable_prefix_caching=None, max_num_seqs=2) as llm:
        assert "Recurrent state takes" in plugin_log.text
        state = worker_of(llm).runner.step.target.state.layers["delta_state"].state
        with torch.inference_mode():
            state["states"][:2], state["history"][:2] = torch.nan, torch.nan
        for prompt, output in zip(prompts, generate(llm, prompts, params), strict=True):
            assert_sampled(target, prompt, output, params)


@slow
def test_a_trained_mtp_module_gives_the_targets_tokens(zoo):
    (target, _), prompts = zoo.with_mtp("qwen3_5_moe", True), prompts_of(1, 6, 90)
    with engine(target, mtp(3, method="qwen3_5_mtp"), batch_sizes=[4]) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(40)))
        assert {step.accepted for step in llm.steps} == {0, 1, 2, 3}


@slow
@pytest.mark.parametrize("family", RECIPES)
def test_w8a8_as_modelslims_recipes_lay_it_out(zoo, family):
    checkpoint = quantized_hybrid(zoo, family)
    with small_engine(checkpoint, mtp(1), quantization="ascend") as llm:
        assert_matches(llm, checkpoint)
        assert_drafts_are_best(llm, partial(checkpoint.mtp.drafts, checkpoint.module), 1)


@slow
def test_more_drafts_than_ascends_operator_takes(zoo):
    target, _ = hybrid_with_mtp(zoo, "qwen3_5")
    spec = drafted_by(zoo.target(), 9, **forced_acceptance(9))
    with engine(target, spec, batch_sizes=[2]) as llm:
        generate(llm, prompts_of(4, 30), greedy(40, seed=1))
        assert counters(llm)[1][7] > 0
        assert_steps_end_in_the_targets_token(llm)


@slow
def test_an_eagle3_head_reads_the_inner_states(zoo):
    target, _ = hybrid_with_mtp(zoo, "qwen3_5")
    head = heads.specforge(zoo, target)
    with engine(target, drafted_by(head, 2, "eagle3", **forced_acceptance(2)), [2]) as llm:
        histories = watch_drafts(llm, prompts_of(3, 20), greedy(14))
    assert_drafts_match(histories, partial(head.module.drafts, target.module), 2)


def test_states_that_do_not_fit_name_the_flag():
    device = SimpleNamespace(zeros=Mock(side_effect=torch.OutOfMemoryError))
    layer = SimpleNamespace(per_row={"states": torch.empty(2)}, pages=None)
    with pytest.raises(ValueError, match=r"state of 8 requests does not fit.*--max-num-seqs"):
        Cache(device, {"delta": layer}, [], (8 + 1, 4), 32)


def test_what_recurrent_state_rules_out_is_refused_by_name(zoo):
    target, _ = hybrid_with_mtp(zoo, "qwen3_5")
    for model, options, message in (
        (zoo.target(), {"speculative_config": drafted_by(target, 2)}, "recurrent state"),
        (target, {"use_replayssm": True}, "Start without --use-replayssm"),
        (target, {"tensor_parallel_size": 4, "distributed_executor_backend": "mp"}, "2 key heads"),
    ):
        with pytest.raises(ValueError, match=message):
            EngineArgs(model.path, **options).create_engine_config()


@slow
def test_a_checkpoint_without_its_mtp_module_is_refused(zoo):
    folder = shutil.copytree(hybrid_with_mtp(zoo, "qwen3_5")[0].path, zoo.folder() / "copy")
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "mtp." not in k}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="no MTP module"), engine(str(folder), mtp(1)):
        pass
