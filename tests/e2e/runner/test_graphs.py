"""One replay a step: padding, capture settings, and the mistakes that graphs invite."""

import dataclasses
from unittest.mock import call, create_autospec

import pytest

from tests.helpers.engine import (
    DEVICE,
    EXACT,
    VARIANTS,
    assert_all_accepted,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    prompts_of,
    stats_of,
    worker_of,
)
from tests.helpers.forwards import count_forwards
from tests.helpers.steps import assert_acceptance_is_due
from vllm_npu_spec.cache.forward import Forward
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.cache.model_state import ModelState


@pytest.mark.parametrize("k", [1, 2, 8])
def test_every_batch_size_up_to_past_the_largest_graph(zoo, k):
    target = zoo.target()
    with engine(target, drafted_by(target, k), batch_sizes=[1, 4]) as llm:
        calls = count_forwards(llm)
        for size in (1, 2, 3, 4, 5):
            prompts, before = prompts_of(*range(2, 2 + size), seed=size), stats_of(llm)
            assert_greedy(target, prompts, generate(llm, prompts, greedy(2 * k + 3)))
            stats = stats_of(llm)
            assert stats["decode_steps"] > before["decode_steps"]
            assert (stats["replays"] == stats["decode_steps"]) == (size <= 4)
        eager_steps = stats["prefill_steps"] + stats["decode_steps"] - stats["replays"]
        eager_steps -= stats["prefill_replays"]
        assert calls == {"target": eager_steps, "draft": k * eager_steps}
        assert_all_accepted(llm)


def test_a_batch_that_shrinks_and_regrows_accepts_as_in_eager_mode(zoo, plugin_log):
    """Twenty requests on sparse graphs, with an eager drafter too."""
    target, prompts = zoo.target(), prompts_of(*range(1, 31))
    params = [greedy(2 + 7 * i % 19) for i in range(30)]
    accepted, steps = [], []
    for eager_drafter, eager in ((False, True), (False, False), (True, False)):
        spec = drafted_by(zoo.noisy(), 3, enforce_eager=eager_drafter)
        with engine(target, spec, [3, 20], max_num_seqs=20, enforce_eager=eager) as llm:
            calls, outputs = count_forwards(llm), []
            for wave in (slice(0, 22), slice(22, 30)):
                outputs += generate(llm, prompts[wave], params[wave])
            assert_greedy(target, prompts, outputs)
            accepted.append(counters(llm)[1])
            steps += llm.steps
            stats = stats_of(llm)
        drafting_steps = stats["prefill_steps"] + (eager or eager_drafter) * stats["decode_steps"]
        # Other texts may bring a step in which every request ends, and two draft passes are saved.
        assert 3 * drafting_steps - calls["draft"] in ([0] if EXACT else [0, 2, 4])
        assert ("forfeits the single replay" in plugin_log.text) == eager_drafter
        assert stats["replays"] == (0 if eager else stats["decode_steps"])
    assert min(accepted[0]) > 0
    if EXACT:
        assert accepted[0] == accepted[1] == accepted[2]
    else:
        assert sum(step.accepted for step in steps) == sum(map(sum, accepted))
        assert_acceptance_is_due(steps, good_drafter_logits(zoo, "llama"))


def test_padding_writes_to_no_block(zoo):
    with engine(zoo.target(), drafted_by(zoo.noisy(), 3), batch_sizes=[8]) as llm:
        tensors = worker_of(llm).cache.lanes
        assert not any(pages.any() for pages in tensors)
        generate(llm, prompts_of(3), greedy(6))
        for pages in tensors:
            assert pages[:4].flatten(1).any(1).tolist() == [False, True, False, False]


def test_a_launch_line_for_vllm_ascend(zoo, plugin_log):
    target = zoo.target()
    options = dict(
        compilation_config={"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [1, 6, 7]},
        additional_config={"enable_cpu_binding": True},
        cudagraph_metrics=True,
        kv_cache_memory_bytes=None,  # so that memory is profiled
        gpu_memory_utilization=0.1,
    )
    with engine(target, drafted_by(target, 2), **options) as llm:
        stats = stats_of(llm)
        assert stats["batch_sizes"] == [1, 2, 3] and stats["graphs"] == 3 * VARIANTS
        runner, seen = worker_of(llm).runner, []
        launch = runner.launch
        runner.launch = lambda *args: seen.append(launch(*args)) or seen[-1]
        prompts = prompts_of(4, 5)
        assert_greedy(target, prompts, generate(llm, prompts, greedy(5)))
    assert [result.kind.value for result in seen[:2]] == ["NONE (prefill)", "FULL"]
    assert seen[1].batch.layout.num_tokens == 6
    for line in (
        "PIECEWISE becomes FULL_DECODE_ONLY",
        "enable_cpu_binding",
        f"Captured {3 * VARIANTS} graphs",
    ):
        assert line in plugin_log.text


def test_rebinding_a_static_tensor_is_refused_and_would_be_caught(zoo):
    target, prompts = zoo.target(), prompts_of(6)
    with engine(target, batch_sizes=[1]) as llm:
        batch = worker_of(llm).runner.launcher.decode_batch(1, 0)
        with pytest.raises(dataclasses.FrozenInstanceError):
            batch.inputs = batch.inputs.clone()
        object.__setattr__(batch, "inputs", batch.inputs.clone())
        with pytest.raises(AssertionError, match="below the best"):
            assert_greedy(target, prompts, generate(llm, prompts))


def params_seen_in_capture(zoo, monkeypatch):
    """The graph params that the target's and the draft's passes were given in the last capture."""
    seen, metadata = {}, ModelState.metadata

    def spy(self, *args):
        meta = metadata(self, *args)
        if meta.span.graph_params is not None:
            seen[self] = meta.span.graph_params
        return meta

    monkeypatch.setattr(ModelState, "metadata", spy)
    with engine(zoo.target(), drafted_by(zoo.target("qwen2"), 3), batch_sizes=[1]) as llm:
        step = worker_of(llm).runner.step
        return {"target": seen[step.target.state], "draft": seen[step.proposer.forward.state]}


def assert_roles_apart(seen):
    assert seen["target"].workspace is not seen["draft"].workspace
    if "npu" in DEVICE:  # one task for each layer of each pass
        assert (len(seen["target"].tasks), len(seen["draft"].tasks)) == (2, 6)


@pytest.mark.parametrize("planted", [False, True])
def test_target_and_draft_have_their_own_graph_params(zoo, monkeypatch, planted):
    if not planted:
        assert_roles_apart(params_seen_in_capture(zoo, monkeypatch))
        return
    init = Forward.__init__
    monkeypatch.setattr(Forward, "__init__", lambda s, m, _, *rest: init(s, m, "target", *rest))
    seen = params_seen_in_capture(zoo, monkeypatch)
    with pytest.raises(AssertionError):
        assert_roles_apart(seen)


@pytest.mark.parametrize("planted", [False, True])
def test_half_precision_stays_within_its_margin(zoo, monkeypatch, planted):
    """And the margin is tight enough to show a KV length that is one short, or a flawed drafter."""
    derive = Metadata.derive

    def one_short(batch, paging, table, layout, start, ends, num_paged, params):
        meta = derive(batch, paging, table, layout, start, ends, num_paged, params)
        if params is None:
            return meta
        shorter = ends.map(lambda lengths: (lengths - 1).clip(min=4))
        wrong = derive(
            batch, paging, table, layout, (start - 1).clamp(min=0), shorter, num_paged, params
        )
        return dataclasses.replace(meta, served=wrong.served)

    if planted:
        monkeypatch.setattr(Metadata, "derive", one_short)
    target, prompts = zoo.target(), prompts_of(3, 8, 150)
    with engine(target, drafted_by(target, 3), batch_sizes=[4], dtype="bfloat16") as llm:
        outputs = generate(llm, prompts, greedy(30))
        if planted:
            with pytest.raises(AssertionError, match="below the best"):
                assert_greedy(target, prompts, outputs, exact=False)
            return
        assert_greedy(target, prompts, outputs, exact=False)
        assert_all_accepted(llm)

        # A drafter that lost one norm's weights is still mostly right, and the text wholly.
        worker_of(llm).runner.step.proposer.model.model.norm.weight.data.fill_(1)
        prompts = prompts_of(3, 4, 5, 6)
        assert_greedy(target, prompts, generate(llm, prompts, greedy(60)), exact=False)
        with pytest.raises(AssertionError, match="the rejected draft"):
            assert_all_accepted(llm)


def test_the_profiler_switches_write_a_trace(zoo, tmp_path, monkeypatch):
    if DEVICE == "npu-sim":  # torch_npu's profiler needs CANN, so only its interface is checked.
        from torch_npu import profiler as vendor

        monkeypatch.setattr(vendor, "profile", create_autospec(vendor.profile))
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path)}
    with engine(zoo.target(), batch_sizes=[1], profiler_config=profiler) as llm:
        llm.start_profile("step")
        generate(llm, prompts_of(3), greedy(3))
        llm.stop_profile()
    if DEVICE == "npu-sim":
        assert vendor.profile.return_value.method_calls == [call.start(), call.stop()]
    else:
        assert list(tmp_path.glob("step_rank0*"))
