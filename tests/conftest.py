"""`--device` picks the device for this whole process, since vLLM settles its platform once.

Without it, this process tests on the CPU, and children run what needs npu-sim or the dry device.
"""

import gc
import logging
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import relay
from vllm_npu_spec.tools import dry_run, sim

CARDS = ("cuda", "npu")
DEVICES = ("cpu", "npu-sim", *CARDS)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",  # Tiny models gain nothing from more, and processes run side by side.
    "TOKENIZERS_PARALLELISM": "false",
}


# Most tests on the rig skip start-up's proof, and so need to be told their ways.
USUAL_WAYS = (
    "attention=rows_direct,latent_attention=rows_direct,travel=gather,shared_experts=inline"
)


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICES, help="default: cpu here, npu-sim in a child")
    parser.addoption(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="of the engines; default: float32 on cpu and npu-sim, bfloat16 on a card",
    )
    parser.addoption("--ways", default="", help="as NPU_SPEC_WAYS, such as attention=masked")
    relay.add_options(parser)


def child_suites(dtype):
    options = ("--device", "npu-sim", "--dtype", dtype)
    return [
        relay.Suite("npu-sim", ("tests/ut/tools/sim",), ("tests/e2e",), options),
        relay.Suite("dry-run", ("tests/ut/tools/dry_run",), (), options, dry_run.VARIABLES),
    ]


def pytest_configure(config):
    device = config.getoption("--device") or ("npu-sim" if os.environ.get("NPU_SIM") else "cpu")
    # A real NPU has only half precision, and that is what a GPU is used with.
    dtype = config.getoption("--dtype") or ("bfloat16" if device in CARDS else "float32")
    os.environ.update(ENVIRONMENT, TEST_DEVICE=device, TEST_DTYPE=dtype)
    # A test that moves HOME must not make npu-sim fetch its wheel again.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    # Containers often set this, and then each of the many children would compile vLLM anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    root = str(Path(__file__).parents[1])  # Spawned workers unpickle functions from the tests.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    ways = [USUAL_WAYS] * (device == "npu-sim") + [config.getoption("--ways")]
    os.environ["NPU_SPEC_WAYS"] = ",".join(ways)
    if device == "npu-sim":
        os.environ["NPU_SPEC_PROOF_SECONDS"] = "0"
    if device != "npu-sim":
        os.environ["VLLM_NPU_SPEC_DEVICE"] = device
    elif not os.environ.get("NPU_SIM"):  # The rig has to start with the interpreter.
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        command = [sys.executable, "-m", "pytest", *config.invocation_params.args]
        os.execve(sys.executable, command, os.environ | sim.environment())
    has_children = device == "cpu" and not config.getoption("--device")
    relay.configure(config, child_suites(dtype) if has_children else [])


@pytest.fixture(scope="session")
def device():
    return os.environ["TEST_DEVICE"]


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.helpers.models.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module", autouse=True)
def collectable_garbage():
    """`engine` leaves the heap frozen."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def routing_logs(tmp_path_factory):
    """Where workers log their choices of experts; see `e2e/routing.py`."""
    folder = tmp_path_factory.mktemp("routings")
    os.environ["TEST_ROUTINGS"] = str(folder)
    return folder


@pytest.fixture(autouse=True)
def fresh_routing_logs(routing_logs):
    """A test's reference must not follow the engine of an earlier test."""
    yield
    for log in routing_logs.iterdir():
        log.unlink()


def listening(caplog, name):
    """vLLM's loggers do not reach the root logger, where pytest listens."""
    from vllm.config.logging import LoggingConfig
    from vllm.logger import configure_logging_if_needed

    configure_logging_if_needed(LoggingConfig())  # Or the first engine does, and drops the handler.
    logger = logging.getLogger(name)
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def vllm_log(caplog):
    yield from listening(caplog, "vllm")


@pytest.fixture
def plugin_log(caplog):
    yield from listening(caplog, "vllm.npu_spec")


@pytest.fixture
def cached_target(tmp_path, monkeypatch):
    from tests.helpers.real_files.checks import cache_the_target

    return cache_the_target(tmp_path, monkeypatch)
