"""Start-up in a new process, the device's bookkeeping, the counts and planted faults."""

import gc
import inspect
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch_npu

from vllm_npu_spec.tools.sim import environment, stats
from vllm_npu_spec.tools.sim.errors import SimError
from vllm_npu_spec.tools.sim.memory import MEMORY
from vllm_npu_spec.tools.sim.state import STATE


def python(code, cwd, **variables):
    env = os.environ | environment() | variables
    return subprocess.run([sys.executable, "-c", code], env=env, cwd=cwd, capture_output=True)


def test_the_wheel_is_visible_without_being_loaded(tmp_path):
    code = """
import importlib.metadata as metadata, importlib.util, sys
assert importlib.util.find_spec("torch_npu")
assert not {"torch", "torch_npu"} & sys.modules.keys()
assert "torch_npu" not in metadata.entry_points(group="torch.backends").names
print(metadata.version("torch-npu"))
"""
    done = python(code, tmp_path)
    assert done.stdout.strip() == b"2.14.0", done.stderr.decode()


def test_a_new_process_loads_the_wheel_and_can_be_made_to_crash(tmp_path):
    code = """
import torch, torch_npu
torch.npu.set_device(0)
print(torch_npu.npu_rms_norm(torch.ones(1, 2), torch.ones(2), 0)[0].tolist(), flush=True)
torch_npu.npu_swiglu(torch.ones(2))
"""
    done = python(code, tmp_path, NPU_SIM_FAULT="npu_swiglu:crash")
    assert (done.returncode, done.stdout.strip()) == (-signal.SIGKILL, b"[[1.0, 1.0]]")


def test_a_planted_fault_breaks_only_its_kernel(monkeypatch):
    x = torch.randn(2, 8)
    swiglu, norm = torch_npu.npu_swiglu(x), torch_npu.npu_rms_norm(x, x[0])[0]
    monkeypatch.setenv("NPU_SIM_FAULT", "npu_swiglu:wrong")
    assert not torch.allclose(torch_npu.npu_swiglu(x), swiglu, atol=0.1)
    assert torch.equal(torch_npu.npu_rms_norm(x, x[0])[0], norm)
    monkeypatch.setenv("NPU_SIM_FAULT", "swiglu:wrong")
    with pytest.raises(SimError, match="NPU_SIM_FAULT"):
        torch_npu.npu_swiglu(x)


def test_a_planted_hang_does_not_return(monkeypatch):
    monkeypatch.setenv("NPU_SIM_FAULT", "npu_swiglu:hang")
    caller = threading.Thread(target=torch_npu.npu_swiglu, args=[torch.ones(2)], daemon=True)
    caller.start()
    caller.join(0.3)
    assert caller.is_alive()


def test_counts_are_published_after_a_replay(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_SIM_STATS_DIR", str(tmp_path))
    before, graph = stats()["calls"].get("npu_swiglu", 0), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch_npu.npu_swiglu(torch.ones(2))
    graph.replay()
    assert stats()["calls"]["npu_swiglu"] == before + 1
    assert json.loads((tmp_path / f"{os.getpid()}.json").read_text()) == stats() | {"card": 0}


def test_set_device_comes_first(monkeypatch):
    monkeypatch.setattr(STATE, "device", None)
    assert torch.npu.is_available() and not torch.npu.is_initialized()
    assert torch.accelerator.memory_allocated() == 0
    for call in (torch.npu.mem_get_info, torch.npu.Stream, torch.npu.synchronize):
        with pytest.raises(SimError, match="set_device"):
            call()
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6")
    with pytest.raises(SimError, match="2 are visible"):
        torch.npu.set_device(2)


def test_asking_for_properties_opens_the_device_and_asking_for_the_name_does_not(monkeypatch):
    monkeypatch.setattr(STATE, "device", None)
    assert torch.npu.get_device_name(1) == "Ascend910B3" and not torch.npu.is_initialized()
    assert torch.npu.get_device_properties(1).total_memory == 2048 << 20
    assert torch.npu.is_initialized()


def test_tensors_older_than_the_device_never_count():
    older = torch.empty(8 << 20, dtype=torch.uint8)
    MEMORY.start()
    newer = torch.empty(4 << 20, dtype=torch.uint8)
    assert torch.npu.memory_allocated() == newer.nbytes
    del older
    assert torch.npu.memory_allocated() == newer.nbytes


def test_free_memory_follows_live_tensors(monkeypatch):
    monkeypatch.setenv("NPU_SIM_MEMORY_MB", "512")
    gc.collect()  # Earlier tests' graphs are cycles, and count until they are collected.
    ballast = torch.empty(16 << 20, dtype=torch.uint8)
    torch.npu.reset_peak_memory_stats()
    free, total = torch.npu.mem_get_info()
    weights = torch.empty(64 << 20, dtype=torch.uint8)
    assert total == 512 << 20
    assert free - torch.npu.mem_get_info()[0] == pytest.approx(weights.nbytes, rel=0.01)
    del weights
    assert torch.npu.max_memory_allocated() >= (63 << 20) + ballast.nbytes
    assert torch.npu.memory_allocated() == pytest.approx(total - free, rel=0.05)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("graphs", "graph graph_pool_handle graph_task_group_begin graph_task_group_end"),
        ("graphs", "graph_task_update_begin graph_task_update_end"),
        ("streams", "Stream Event ExternalEvent"),
        ("utils", "set_device synchronize current_stream stream"),
        ("memory", "memory_allocated max_memory_allocated reset_peak_memory_stats empty_cache"),
    ],
)
def test_signatures_are_the_wheels(module, names):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for name in names.split():
        real, model = (
            getattr(sys.modules[f"torch_npu.npu.{module}"], name),
            getattr(torch.npu, name),
        )
        assert real is not model and parameters(real) == parameters(model), name
