"""Fused operators and `npu_spec.fused`, and MLA prefills in one call."""

from collections import Counter
from functools import partial
from importlib import import_module

import pytest

from tests.helpers.drafts import watch_drafts
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    EXACT,
    assert_greedy,
    engine,
    generate,
    greedy,
    prompts_of,
)
from tests.helpers.models.quantized import Source, mixed, modelslim
from tests.helpers.w8a8 import assert_matches, small_engine
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.attention import mla
from vllm_npu_spec.tools import sim
from vllm_npu_spec.tools.check.catalogue import PROBES

on_the_rig = pytest.mark.skipif(DEVICE != "npu-sim", reason="only the rig counts operators")
MTP = {"method": "mtp", "num_speculative_tokens": 2}
FUSED = {  # with the probe of each
    "npu_transpose_batchmatmul": "absorbed_mla",
    "npu_interleave_rope": "latent_rope",
    "npu_kv_rmsnorm_rope_cache": "latent_store",
    "npu_attention_update": "attention_merge",
    "npu_grouped_matmul_swiglu_quant_v2": "swiglu_experts",
    "npu_add_rms_norm_quant": "static_norm",
    "npu_add_rms_norm_dynamic_quant": "dynamic_norm",
}


def calls():
    return Counter(sim.stats()["calls"])


@on_the_rig
def test_with_fused_off_no_fused_operator_runs_and_tokens_and_drafts_stay(zoo):
    target, seen = modelslim(Source(zoo, *zoo.with_mtp("deepseek")), mixed), []
    for fused in (False, True):
        before, settings = calls(), {"npu_spec": {"fused": fused}}
        with small_engine(target, MTP, additional_config=settings) as llm:
            # The longer prompt takes two chunks, of which the second has a history.
            seen.append(watch_drafts(llm, prompts_of(3, 60), greedy(5)))
            if not fused:
                assert_matches(llm, target)
        ran = FUSED.keys() & (calls() - before).keys()
        # In bfloat16 this operator needs scales that bfloat16 holds, and these are float32.
        due = FUSED.keys() - ([] if EXACT else ["npu_add_rms_norm_quant"])
        assert ran == (due if fused else set())
    assert all(len(history) > 1 for history in seen[0])
    assert seen[0] == seen[1] or not EXACT  # In half precision, they round in different places.


@on_the_rig
@pytest.mark.parametrize(("operator", "name"), FUSED.items())
def test_a_wrong_fused_operator_fails_its_probe(monkeypatch, operator, name):
    get_device().open(0)
    assert name in [probe.name for probe in PROBES]
    run = partial(import_module("vllm_npu_spec.tools.check.probes.trials").run, name)
    run()
    monkeypatch.setenv("NPU_SIM_FAULT", f"{operator}:wrong")
    with pytest.raises(AssertionError, match="in eager mode"):
        run()


def test_mla_prefills_share_their_attention_calls(zoo, monkeypatch):
    """Two have a cached block each, and between them lies one that has none."""
    monkeypatch.setattr(mla, "HISTORY_CHUNK", BLOCK + 24)
    target, (prefix,) = zoo.target("deepseek"), prompts_of(BLOCK + 1)
    first, fresh, last = prompts_of(20, 25, 30, seed=1)
    prompts, seen = [prefix + first, fresh, prefix + last], []
    with engine(target, enforce_eager=True) as llm:
        generate(llm, [prefix], greedy(1))
        kernels = get_device().kernels
        among_new, over_cached = kernels.causal_attention, kernels.history_attention

        def causal(query, key, value, layout, scale):
            seen.append(layout.host_lens)
            return among_new(query, key, value, layout, scale)

        def history(query, key, value, query_lens, seq_lens, scale):
            seen.append((query_lens, seq_lens))
            return over_cached(query, key, value, query_lens, seq_lens, scale)

        monkeypatch.setattr(kernels, "causal_attention", causal)
        monkeypatch.setattr(kernels, "history_attention", history)
        assert_greedy(target, prompts, generate(llm, prompts, greedy(4)))
    a_layer = [(21, 25, 31), ((21, 31), (BLOCK, 24)), ((31,), (BLOCK - 24,))]
    assert seen == a_layer * 2
