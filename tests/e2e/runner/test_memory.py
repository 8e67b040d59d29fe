"""Graphs and the largest step are budgeted before the cache, and a shortage names its flag."""

from importlib import import_module

import pytest
from vllm import EngineArgs
from vllm.usage.usage_lib import UsageContext

from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    assert_all_accepted,
    assert_greedy,
    drafted_by,
    engine,
    greedy,
    prompts_of,
    run,
    stats_of,
)
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.attention import mla
from vllm_npu_spec.proof.errors import NotApplicable


def test_a_failed_capture_names_the_flag_to_lower(zoo, monkeypatch):
    def exhausted(params):
        raise RuntimeError("error code 207008")

    monkeypatch.setattr(get_device(), "new_graph", exhausted)
    message = "(?s)207008.*lower --max-cudagraph-capture-size"
    with pytest.raises(RuntimeError, match=message), engine(zoo.target()):
        pass


def test_too_little_memory_names_the_flags(zoo, monkeypatch):
    monkeypatch.setattr(get_device(), "kv_cache_bytes", lambda *args: -(5 << 20))
    message = "No memory is left.* MiB short.*--gpu-memory-utilization"
    with pytest.raises(ValueError, match=message), engine(zoo.target(), kv_cache_memory_bytes=None):
        pass


@pytest.mark.skipif(DEVICE == "cpu", reason="its cache has a fixed size")
def test_a_card_with_less_free_than_the_share_says_so(zoo, monkeypatch):
    device = get_device()
    device.open(0)
    monkeypatch.setattr(device, "_free_at_start", int(0.555 * device.api.mem_get_info()[1]))
    message = "free at start-up, less than the share of 0.92.*--gpu-memory-utilization 0.55"
    with pytest.raises(ValueError, match=message), engine(zoo.target(), kv_cache_memory_bytes=None):
        pass
    with pytest.raises(NotApplicable, match="other processes"):  # `check` does not fail for that.
        import_module("vllm_npu_spec.tools.check.probes.engine").defaults()


@pytest.mark.skipif(DEVICE == "cpu", reason="its cache has a fixed size")
def test_the_profile_includes_a_late_chunk_of_a_long_mla_prompt(zoo, monkeypatch):
    monkeypatch.setattr(mla.LatentAttention, "costliest_history", 2 * BLOCK)
    monkeypatch.setattr(mla, "HISTORY_CHUNK", BLOCK)
    device, calls = get_device(), []
    device.open(0)
    attend = device.kernels.history_attention

    def spy(query, key, *rest):
        calls.append((len(query), len(key)))
        return attend(query, key, *rest)

    monkeypatch.setattr(device.kernels, "history_attention", spy)
    options = dict(kv_cache_memory_bytes=None, max_num_batched_tokens=100, enforce_eager=True)
    (target, _), spec = zoo.with_mtp("deepseek"), {"method": "mtp", "num_speculative_tokens": 2}
    with engine(target, spec, gpu_memory_utilization=0.1, **options) as llm:
        profiled = max(calls)
        calls.clear()
        run(llm, prompts_of(310), greedy(1))
    assert profiled == max(calls) == (100, BLOCK)


@pytest.mark.skipif(DEVICE != "npu-sim", reason="the rig's card can be of any size")
@pytest.mark.parametrize(("gib", "most"), [(64, 256), (96, 1024)])
def test_vllm_picks_its_batch_limit_by_the_cards_memory(zoo, monkeypatch, gib, most):
    from vllm_npu_spec.tools.sim.state import STATE

    monkeypatch.setenv("NPU_SIM_MEMORY_MB", str(gib << 10))
    monkeypatch.setattr(STATE, "device", None)  # as in the front end
    config = EngineArgs(zoo.target().path).create_engine_config(UsageContext.LLM_CLASS)
    assert config.scheduler_config.max_num_seqs == most
    assert STATE.device is None


@pytest.mark.slow
def test_a_deep_model_with_a_large_vocabulary_keeps_to_its_budget(zoo):
    """A graph for every batch size, K=7, logprobs and a full batch."""
    graphs = {"max_cudagraph_capture_size": 4 * 8}
    target, prompts = zoo.target(num_hidden_layers=16, vocab_size=65536), prompts_of(2, 3, 4, 5)
    share, device = 0.75, get_device()
    options = dict(kv_cache_memory_bytes=None, gpu_memory_utilization=share, max_num_seqs=4)
    with engine(target, drafted_by(target, 7), compilation_config=graphs, **options) as llm:
        samples = [result.outputs[0] for result in run(llm, prompts, greedy(20, logprobs=20))]
        if DEVICE != "cpu":  # whose cache has a fixed size
            budget = share * device.api.mem_get_info()[1]
            assert 0.8 * budget < device.api.max_memory_allocated() <= 1.005 * budget
        stats = stats_of(llm)
        assert stats["batch_sizes"] == [1, 2, 3, 4] and stats["replays"] == stats["decode_steps"]
        assert_all_accepted(llm)
    assert_greedy(target, prompts, [list(sample.token_ids) for sample in samples])
    assert {len(entries) for sample in samples for entries in sample.logprobs} == {20}
