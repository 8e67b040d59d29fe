"""`--device` picks the device for this whole process, since vLLM settles its platform once."""

import os
import sys
from pathlib import Path

import pytest

from tests import npu_sim

DEVICES = ("cpu", "npu-sim", "cuda", "npu")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",  # Tiny models gain nothing from more, and processes run side by side.
    "TOKENIZERS_PARALLELISM": "false",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICES, help="default: cpu here, npu-sim in a child")


def pytest_configure(config):
    device = config.getoption("--device") or ("npu-sim" if os.environ.get("NPU_SIM") else "cpu")
    os.environ.update(ENVIRONMENT, TEST_DEVICE=device)
    root = str(Path(__file__).parents[1])  # Spawned workers unpickle functions from the tests.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    if device != "npu-sim":
        os.environ["VLLM_NPU_SPEC_DEVICE"] = device
    elif not os.environ.get("NPU_SIM"):  # The rig has to start with the interpreter.
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        command = [sys.executable, "-m", "pytest", *config.invocation_params.args]
        os.execve(sys.executable, command, os.environ | npu_sim.environment())


@pytest.fixture(scope="session")
def device():
    return os.environ["TEST_DEVICE"]


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.models.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("models"))
