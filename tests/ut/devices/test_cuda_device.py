"""What the CUDA device does before it has a GPU."""

import gc
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from vllm_npu_spec.devices.cuda.device import CudaDevice
from vllm_npu_spec.ops.graph_params import GraphParams, Workspace

LOAD = """
import sys, torch
from vllm_npu_spec.devices.cuda.device import CudaDevice
torch.version.cuda = "13.0"
CudaDevice().load()
print(torch.cuda.is_initialized(), "vllm_npu_spec.devices.cuda.kernels" in sys.modules)
"""


@pytest.fixture(autouse=True)
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_load_neither_initialises_cuda_nor_imports_the_kernels():
    output = subprocess.check_output([sys.executable, "-c", LOAD], text=True)
    assert output.splitlines()[-1] == "False False"


def test_a_cpu_build_of_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RuntimeError, match=r"built without CUDA\. Install a CUDA build"):
        CudaDevice().load()


def test_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RuntimeError, match="needs Triton, which is not installed"):
        CudaDevice().load()


@pytest.mark.parametrize("count", [0, 2])
def test_too_few_gpus_are_named(count, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    with pytest.raises(RuntimeError, match=f"GPU {count}, but {count} are visible.*CUDA_VISIBLE"):
        CudaDevice().open(count)


@pytest.mark.parametrize(("major", "minor"), [(6, 1), (7, 5), (8, 0), (12, 0)])
def test_a_gpu_before_ampere_is_refused(major, minor, monkeypatch):
    cards = [None, SimpleNamespace(name="Some GPU", major=major, minor=minor)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_device", Mock(side_effect=RuntimeError("taken")))
    refusal = rf"GPU 1 \(Some GPU\) has compute capability {major}\.{minor}.*Pick an Ampere"
    with pytest.raises(RuntimeError, match=refusal if major < 8 else "taken"):
        CudaDevice().open(1)


def test_a_cards_memory_comes_from_nvml(monkeypatch):
    from vllm.third_party import pynvml

    sizes, calls = {"card 0": 24 << 30, "card 3": 80 << 30}, []
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: calls.append("init"))
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: calls.append("shutdown"))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", "card {}".format)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card: Mock(total=sizes[card]))
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: calls.append("context"))
    assert [CudaDevice().total_memory(index) for index in (0, 3)] == [24 << 30, 80 << 30]
    with pytest.raises(KeyError):
        CudaDevice().total_memory(1)
    assert calls == 3 * ["init", "shutdown"]


def test_capture_warms_up_first_and_shares_one_pool(monkeypatch):
    events, params = [], {"target": GraphParams(Workspace())}

    @contextmanager
    def capturing(graph, pool, capture_error_mode):
        events.append((pool, capture_error_mode))
        yield

    def work(given):
        events.append((given["target"].warm_up, gc.isenabled()))
        return len(given)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    device = CudaDevice()
    assert [device.new_graph(params).capture(work) for _ in range(2)] == [1, 1]
    assert events == 2 * [(True, True), (device.graph_pool, "thread_local"), (False, False)]
    assert gc.isenabled()
