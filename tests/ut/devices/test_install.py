"""Each install fault gives one message, with its cause and fix, from vLLM and from `check`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

from tests.helpers.processes import ROOT
from vllm_npu_spec.devices.ascend import limits, stack, versions
from vllm_npu_spec.devices.cpu.device import CpuDevice
from vllm_npu_spec.tools import sim
from vllm_npu_spec.tools.sim.install import install

BIN = Path(sys.executable).parent
AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
NPU = {"VLLM_NPU_SPEC_DEVICE": "npu"}
# The stand-in libraries and the absent packages below would be shadowed by real ones.
pytestmark = pytest.mark.skipif("ASCEND_HOME_PATH" in os.environ, reason="the host has CANN")
needs_cuda_torch = pytest.mark.skipif(not torch.version.cuda, reason="torch is a CPU build")


def run(variables, *command):
    """In a process without the rig, unless `variables` start it."""
    env = {name: value for name, value in os.environ.items() if name not in ("NPU_SIM", AUTOLOAD)}
    env |= {"PYTHONPATH": str(ROOT), "VLLM_NPU_SPEC_DEVICE": "cpu"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env=env, text=True, timeout=600, **pipes)


def start_engine(variables, model):
    options = "enforce_eager=True, max_model_len=64, kv_cache_memory_bytes=1 << 24"
    config = f"vllm.LLM({model!r}, {options}).llm_engine.vllm_config"
    source = f"import vllm; print({config}.parallel_config.worker_cls)"
    return run(variables, sys.executable, "-c", source)


def failure_of_check(variables):
    done = run(variables, BIN / "vllm-npu-spec", "check", "--json")
    *before, last = json.loads(done.stdout)["probes"]
    assert (done.returncode, last["status"]) == (1, "fail")
    assert all(row["status"] == "pass" for row in before)
    return last["detail"]


def distribution(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    return {"PYTHONPATH": str(folder)}


def without_cann(folder):
    """The real wheel. With no CANN it cannot abort, so any torch may pose as a CPU build."""
    (folder / "sitecustomize.py").write_text("import torch\ntorch.version.cuda = None\n")
    return NPU | {"PYTHONPATH": f"{folder}{os.pathsep}{install()[0]}", AUTOLOAD: "0"}


def cann(folder, version):
    (folder / "ascend_toolkit_install.info").write_text(f"version={version}\n")
    return {"ASCEND_HOME_PATH": str(folder)}


def beside_cuda_torch(folder):
    wheel, libraries = install()
    paths = [str(libraries), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return NPU | {"PYTHONPATH": str(wheel), "LD_LIBRARY_PATH": os.pathsep.join(paths)}


def beside_vllm_ascend(folder):
    (folder / "vllm_ascend.py").write_text("def register(): return 'vllm_ascend.NPUPlatform'\n")
    entry = "[vllm.platform_plugins]\nascend = vllm_ascend:register\n"
    return distribution(folder, "vllm_ascend", "0.35.0", entry)


FAULTS = {
    "no torch-npu": (lambda _: NPU, "torch-npu, which is not installed", "[npu] extra"),
    "no CANN": (without_cann, "cannot load CANN", "set_env.sh"),
    "old CANN": (
        lambda folder: without_cann(folder) | cann(folder, "8.5.0"),
        "CANN 8.5.0",
        "Install CANN 9.2",
    ),
    "CUDA torch": (
        lambda folder: beside_cuda_torch(folder) | {AUTOLOAD: "0"},
        "is a CUDA build",
        "Install the CPU builds",
    ),
    "torch-npu on another device": (
        lambda folder: without_cann(folder) | {"VLLM_NPU_SPEC_DEVICE": "cpu"},
        "cannot load CANN",
        "uninstall torch-npu",
    ),
    "another vLLM": (
        lambda folder: distribution(folder, "vllm", "0.35.0"),
        "vLLM 0.35.0 is installed",
        "Install vllm==0.36.0",
    ),
    "task queue": (
        lambda _: sim.environment() | {"TASK_QUEUE_ENABLE": "2"},
        "TASK_QUEUE_ENABLE=2",
        "set it to 1",
    ),
    "wrong chip": (
        lambda _: sim.environment() | {"NPU_SIM_CHIP": "Ascend310P3"},
        "is an Ascend310P3",
        "Use vllm-ascend",
    ),
    "misspelt device": (lambda _: {"VLLM_NPU_SPEC_DEVICE": "nup"}, "'nup'", "auto, npu, cuda"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [pytest.param(f, marks=[needs_cuda_torch] * (f == "CUDA torch")) for f in FAULTS]
)
def test_vllm_and_check_name_the_cause_and_the_fix(fault, tmp_path, zoo):
    plant, cause, fix = FAULTS[fault]
    variables = plant(tmp_path)
    done = start_engine(variables, zoo.target().path)
    assert done.returncode == 1
    errors = [line for line in done.stdout.splitlines() if "Error: " in line]
    for message in errors[-1], failure_of_check(variables):
        assert cause in message and fix in message


@pytest.mark.slow
@needs_cuda_torch
def test_check_survives_an_import_of_torch_that_aborts(tmp_path):
    variables = beside_cuda_torch(tmp_path)
    assert run(variables, sys.executable, "-c", "import torch").returncode == -signal.SIGABRT
    message = failure_of_check(variables)
    assert "is a CUDA build" in message and f"{AUTOLOAD}=0" in message


@pytest.mark.slow
def test_beside_vllm_ascend_the_logged_setting_works(tmp_path, zoo):
    variables, advice = beside_vllm_ascend(tmp_path), "Set VLLM_PLUGINS=npu_spec"
    refused = start_engine(variables, zoo.target().path)
    assert refused.returncode == 1 and refused.stdout.count(advice) == 1
    assert advice in failure_of_check(variables)
    advised = start_engine(variables | {"VLLM_PLUGINS": "npu_spec"}, zoo.target().path)
    assert advised.returncode == 0 and advice not in advised.stdout
    assert "vllm_npu_spec.worker.Worker" in advised.stdout.splitlines()


@pytest.mark.slow
def test_check_notices_that_vllm_does_not_load_the_plugin():
    assert "Set VLLM_PLUGINS=npu_spec" in failure_of_check({"VLLM_PLUGINS": "ascend"})


@needs_cuda_torch
def test_vllm_serve_names_the_cause_before_transformers_can_abort(tmp_path):
    variables = beside_cuda_torch(tmp_path) | {AUTOLOAD: "0"}
    done = run(variables, BIN / "vllm", "serve", tmp_path, "--host", "127.0.0.1")
    assert done.returncode == 1 and "is a CUDA build" in done.stdout.splitlines()[-1]


def test_the_task_queue_setting_is_refused_before_anything_loads(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", " 2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE=2"):
        stack.load()


def test_the_cpu_device_refuses_a_torch_that_knows_no_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)
    with pytest.raises(RuntimeError, match=r"CPU-only build.*Install the default build"):
        CpuDevice().load()


@pytest.fixture
def sound_wheel(monkeypatch):
    """A torch-npu that loads. What `stack.load` exports ends with the test."""
    monkeypatch.setattr(stack.metadata, "version", lambda name: stack.TORCH_NPU_VERSION)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(stack, "import_module", Mock())
    with patch.dict(os.environ):
        yield


@pytest.mark.parametrize("version", ["8.3.RC1", "8.5.0", "9.0.0-beta.2"])
def test_an_old_cann_is_refused(version, sound_wheel, tmp_path):
    os.environ.update(cann(tmp_path, version))
    refusal = f"CANN {version}, in {tmp_path}, is too old.*Install CANN 9.2"
    with pytest.raises(RuntimeError, match=refusal):
        stack.load()
    stack.import_module.side_effect = ImportError("undefined symbol: aclrtSomethingNew")
    with pytest.raises(RuntimeError, match=refusal):
        stack.load_if_installed()


@pytest.mark.parametrize("version", ["9.1.0", "9.2.RC1", "9.10.0", "10.0.0", "V100R001", None])
def test_an_unreadable_cann_is_only_a_warning(version, sound_wheel, tmp_path, plugin_log):
    os.environ.update(cann(tmp_path, version) if version else {"ASCEND_HOME_PATH": str(tmp_path)})
    stack.load()
    stack.import_module.assert_called_once_with("torch_npu")
    assert ("Cannot read CANN's version" in plugin_log.text) == (version in ("V100R001", None))


def test_hccl_waits_half_an_hour_unless_the_user_says(sound_wheel, tmp_path):
    os.environ.update(cann(tmp_path, "9.2.0"))
    os.environ.pop("HCCL_CONNECT_TIMEOUT", None)
    stack.load()
    assert os.environ["HCCL_CONNECT_TIMEOUT"] == "1800"
    os.environ["HCCL_CONNECT_TIMEOUT"] = "300"
    stack.load()
    assert os.environ["HCCL_CONNECT_TIMEOUT"] == "300"


def test_another_torch_npu_is_refused(sound_wheel, monkeypatch):
    monkeypatch.setattr(stack.metadata, "version", lambda name: "2.10.0")
    with pytest.raises(RuntimeError, match=r"2\.10\.0 is installed\. Install torch-npu==2\.14\.0"):
        stack.load()


@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend910A", "Ascend910B", "Ascend950PR_9589"])
def test_other_chips_are_refused(chip):
    with pytest.raises(RuntimeError, match=f"{chip}, but .* Atlas A2"):
        limits.check_chip(chip)


def test_versions_come_from_the_install_files(tmp_path, monkeypatch):
    (tmp_path / "aarch64-linux").mkdir()
    info = "package_name=Ascend-cann-toolkit\nversion=9.1.0\ninnerversion=V100\n"
    (tmp_path / "aarch64-linux" / "ascend_toolkit_install.info").write_text(info)
    (tmp_path / "version.info").write_text("Version=25.5.1\nascendhal_version=7.35\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setattr(versions, "DRIVER_INFO", tmp_path / "version.info")
    found = versions.versions()
    assert (found["CANN"], found["driver"]) == ("9.1.0", "25.5.1")
