"""Which device this process uses, from `VLLM_NPU_SPEC_DEVICE` and the host."""

import os
from functools import cache
from importlib.metadata import entry_points
from multiprocessing import current_process
from pathlib import Path

from vllm_npu_spec.log import logger

VARIABLE = "VLLM_NPU_SPEC_DEVICE"
NAMES = ("npu", "cuda", "cpu")
PLUGIN = "npu_spec"  # the entry point's name
DEVICE_NODES = Path("/dev")


def requested() -> str:
    return os.environ.get(VARIABLE, "").strip().lower() or "auto"


def host_has_npu() -> bool:
    """Look for the driver's nodes, so that a broken Python stack is an error, not a fall back."""
    return any(DEVICE_NODES.glob("davinci[0-9]*"))


def vllm_has_own_platform() -> bool:
    from vllm.platforms import builtin_platform_plugins

    for probe in builtin_platform_plugins.values():
        try:
            if probe() is not None:
                return True
        except Exception:  # vLLM also takes a probe that raises as "not here".
            continue
    return False


def rival_plugins() -> list[str]:
    """The other platform plugins that vLLM will load."""
    names = entry_points(group="vllm.platform_plugins").names - {PLUGIN}
    allowed = os.environ.get("VLLM_PLUGINS")
    return sorted(names if allowed is None else names & set(allowed.split(",")))


def rivalry(rivals: list[str]) -> str:
    return (
        f"Another platform plugin is installed ({', '.join(rivals)}), and vLLM refuses to start "
        f"if two are active. Set VLLM_PLUGINS={PLUGIN} to use vllm-npu-spec."
    )


@cache
def takes_over() -> bool:
    """Never raises: vLLM would swallow the error and go on without the plugin."""
    falls_back = requested() == "auto" and not host_has_npu()
    if falls_back and vllm_has_own_platform():
        _announce(
            "vllm-npu-spec found no Ascend NPU and leaves vLLM on its own platform. "
            f"Set {VARIABLE}=cuda or {VARIABLE}=cpu to use the plugin here."
        )
        return False
    if falls_back:
        _announce("vllm-npu-spec found no Ascend NPU and uses its CPU fallback.")
    if rivals := rival_plugins():
        _announce(rivalry(rivals))
    return True


def _announce(message: str) -> None:
    """vLLM picks its platform before it sets up logging, so only a warning is shown."""
    if current_process().name == "MainProcess":
        logger.warning(message)


def device_name() -> str:
    """A misspelt name gives the CPU, as vLLM swallows errors here. `check_requested` reports it."""
    if requested() in NAMES:
        return requested()
    return "npu" if requested() == "auto" and host_has_npu() else "cpu"


def check_requested() -> None:
    if requested() not in ("auto", *NAMES):
        raise ValueError(
            f"{VARIABLE}={os.environ[VARIABLE]!r} names no device. Use auto, npu, cuda or cpu."
        )


def check_torch_npu() -> None:
    """transformers imports torch-npu wherever it is installed. Load it first, to name a fault."""
    from vllm_npu_spec.devices.ascend import stack

    try:
        stack.load_if_installed()
    except RuntimeError as error:
        if device_name() == "npu":
            raise
        raise RuntimeError(f"{error} If you use no NPU, uninstall torch-npu instead.") from None
