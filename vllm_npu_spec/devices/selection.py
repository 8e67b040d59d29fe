"""Which device this process uses, from `VLLM_NPU_SPEC_DEVICE` and the host."""

import os
from functools import cache
from pathlib import Path

from vllm_npu_spec.log import logger

VARIABLE = "VLLM_NPU_SPEC_DEVICE"
NAMES = ("npu", "cuda", "cpu")


def requested() -> str:
    return os.environ.get(VARIABLE, "").strip().lower() or "auto"


def host_has_npu() -> bool:
    """Look for the driver's nodes, so that a broken Python stack is an error, not a fall back."""
    return any(Path("/dev").glob("davinci[0-9]*"))


def vllm_has_own_platform() -> bool:
    from vllm.platforms import builtin_platform_plugins

    for probe in builtin_platform_plugins.values():
        try:
            if probe() is not None:
                return True
        except Exception:  # vLLM also takes a probe that raises as "not here".
            continue
    return False


@cache
def takes_over() -> bool:
    """Never raises: vLLM would swallow the error and go on without the plugin."""
    if requested() != "auto" or host_has_npu():
        return True
    if vllm_has_own_platform():
        logger.info(
            "vllm-npu-spec found no Ascend NPU and leaves vLLM on its own platform. "
            "Set %s=cuda or %s=cpu to use the plugin here.",
            VARIABLE,
            VARIABLE,
        )
        return False
    logger.info("vllm-npu-spec found no Ascend NPU and uses its CPU fallback.")
    return True


def device_name() -> str:
    """A misspelt name gives the CPU here; `check_requested` reports it once errors are heard."""
    if requested() in NAMES:
        return requested()
    return "npu" if requested() == "auto" and host_has_npu() else "cpu"


def check_requested() -> None:
    if requested() not in ("auto", *NAMES):
        raise ValueError(
            f"{VARIABLE}={os.environ[VARIABLE]!r} names no device. Use auto, npu, cuda or cpu."
        )
