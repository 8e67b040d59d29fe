"""Whatever vLLM can ask of a worker is done, or refused by name."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
import vllm
from vllm.distributed import GroupCoordinator

from tests.helpers.configs import configure
from tests.helpers.engine import (
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    worker_of,
)
from vllm_npu_spec.adapter.refusals.calls import REFUSED_METHODS
from vllm_npu_spec.runner import assembly
from vllm_npu_spec.training.calls import METHODS
from vllm_npu_spec.worker import Worker

# vLLM's base class does all that these need. Any other that it has would be a stub.
INHERITED = {
    *("apply_model", "get_model_inspection", "check_health", "notify_kv_cache_ready"),
    *("set_kv_cache_layout", "set_mamba_block_size", "reset_mm_cache"),
    *("extensible_kv_cache_unsupported_reason", "disable_extensible_kv_cache"),
    *("release_late_interaction_query_cache",),
}


def methods_that_vllm_calls():
    """The names that its source passes to `collective_rpc`."""
    for path in Path(vllm.__file__).parent.rglob("*.py"):
        if "collective_rpc" not in (source := path.read_text(encoding="utf-8")):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and "collective_rpc" in ast.unparse(node.func):
                named = [keyword.value for keyword in node.keywords if keyword.arg == "method"]
                for name in (*node.args[:1], *named):
                    if isinstance(name, ast.Constant):
                        yield name.value


def test_each_method_is_implemented_or_refused(zoo):
    called = set(methods_that_vllm_calls())
    assert {"execute_model", "probe_forward", "sleep", "reset_weights"} <= called
    assert called - set(vars(Worker)) - INHERITED - {*REFUSED_METHODS, *METHODS} == set()
    assert not [m for m in INHERITED if "NotImplemented" in inspect.getsource(getattr(Worker, m))]

    target, prompts = zoo.target(), prompts_of(4)
    with engine(target, batch_sizes=[1]) as llm:
        for name in REFUSED_METHODS:
            with pytest.raises(NotImplementedError, match=rf"does not support .*\({name}\)"):
                llm.collective_rpc(name, args=(1,))
        assert "head_size=64" in llm.collective_rpc("get_model_inspection")[0]
        assert all(callable(getattr(worker_of(llm), name)) for name in METHODS)
        assert_greedy(target, prompts, generate(llm, prompts))


class Extension:
    def update_weights(self):
        return "the user's own"


def test_a_worker_extension_may_bring_its_own_method_for_trainers(zoo):
    options = dict(worker_extension_cls=f"{__name__}.Extension", enforce_eager=True)
    bases = Worker.__bases__
    try:
        with engine(zoo.target(), **options) as llm:
            assert llm.collective_rpc("update_weights") == ["the user's own"]
    finally:
        Worker.__bases__ = bases  # vLLM has added the extension to them.


def test_the_probe_reports_a_step_that_fails(zoo, monkeypatch):
    with engine(zoo.target(), batch_sizes=[1]) as llm:
        worker = worker_of(llm)
        assert worker.probe_forward() is None
        monkeypatch.setattr(worker.runner.launcher, "run", lambda *args: 1 / 0)
        assert "ZeroDivisionError" in worker.probe_forward()


@pytest.mark.parametrize(
    ("options", "variable", "message"),
    [
        ({}, "VLLM_BATCH_INVARIANT", "batch invariance. Start without VLLM_BATCH_INVARIANT"),
        (dict(attention_config={"use_non_causal": True}), None, "Start without use_non_causal"),
        (
            dict(enable_fault_tolerance=True, data_parallel_size=2, data_parallel_rank=0),
            None,
            "Start without --enable-fault-tolerance",
        ),
    ],
)
def test_switches_that_would_do_nothing_are_refused(zoo, monkeypatch, options, variable, message):
    vllm.envs.disable_envs_cache()
    if variable:
        monkeypatch.setenv(variable, "1")
    with pytest.raises(ValueError, match=message):
        configure(zoo.target("qwen3_moe"), **options)


@pytest.mark.parametrize("variable", ["VLLM_COMPUTE_NANS_IN_LOGITS", "VLLM_RAISE_ON_LOGIT_NANS"])
def test_nan_logits_are_counted_for_their_request_alone(zoo, monkeypatch, variable):
    vllm.envs.disable_envs_cache()
    monkeypatch.setenv(variable, "1")
    target, poison, params = zoo.target(), 257, greedy(9, logit_bias={257: -100.0})

    def corrupted():
        return next(m.value for m in llm.get_metrics() if m.name == "vllm:corrupted_requests")

    try:
        with engine(target, drafted_by(target, 2), batch_sizes=[2]) as llm:
            worker_of(llm).get_model().model.embed_tokens.weight.data[poison] = torch.nan
            generate(llm, prompts_of(3, 4), params)
            assert corrupted() == 0
            if "RAISE" in variable:
                with pytest.raises(RuntimeError, match="NaNs detected in logits"):
                    generate(llm, [[1, 2], [poison]], params)
            else:
                generate(llm, [[1, 2], [poison]], params)
                assert corrupted() == 1
    finally:
        vllm.envs.disable_envs_cache()


def test_dummy_weights_are_loaded_when_asked_for_and_ranks_then_wait(zoo, monkeypatch):
    target, events, load, load_model = zoo.target(), [], assembly.load, Worker.load_model
    monkeypatch.setattr(Worker, "load_model", lambda w: load_model(w, load_dummy_weights=True))
    monkeypatch.setattr(assembly, "load", lambda *args: (load(*args), events.append("loaded"))[0])
    monkeypatch.setattr(GroupCoordinator, "barrier", lambda g: events.append(g.unique_name))
    with engine(target, enforce_eager=True) as llm:
        embedding = worker_of(llm).get_model().model.embed_tokens.weight
        assert embedding.abs().max() < 0.01 < target.module.model.embed_tokens.weight.abs().max()
    assert events[events.index("loaded") + 1].startswith("world")


def test_the_error_of_a_failed_execute_model_reaches_the_caller(zoo, monkeypatch):
    """As with several workers, where the engine goes on before it has their answer."""
    with engine(zoo.target(), enforce_eager=True, async_scheduling=True) as llm:
        executor = llm.llm_engine.model_executor

        def execute(schedule, non_block):
            return executor.collective_rpc("execute_model", args=(schedule,), non_block=True)

        monkeypatch.setattr(executor, "execute_model", execute)
        monkeypatch.setattr(worker_of(llm).runner.requests, "update_from", lambda schedule: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generate(llm, prompts_of(3))
