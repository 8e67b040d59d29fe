"""The versions of CANN and the driver, read from their files so that a broken stack has them."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vllm_npu_spec.log import logger

DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")
# The wheel of torch-npu 2.14.0 asks for CANN 9.1.0, and its makers pair it with 9.2.0.
OLDEST_CANN = (9, 1)
CANN_FIX = (
    "Install CANN 9.2 (9.1 at the least) with its operator package and driver, and source its "
    "set_env.sh (see docs/install.md)."
)


def versions() -> dict[str, str]:
    found = {"CANN": "not found: ASCEND_HOME_PATH is unset", "driver": _version_in([DRIVER_INFO])}
    if home := os.environ.get("ASCEND_HOME_PATH"):
        patterns = "ascend_*_install.info", "*/ascend_*_install.info"
        found["CANN"] = _version_in(path for p in patterns for path in sorted(Path(home).glob(p)))
    return found


def refuse_old_cann() -> None:
    """An old CANN would fail much later, on the first operator that it lacks."""
    version = versions()["CANN"]
    if (release := _release(version)) and release < OLDEST_CANN:
        raise RuntimeError(
            f"CANN {version}, in {os.environ['ASCEND_HOME_PATH']}, is too old for torch-npu and "
            f"the operators that the plugin calls. {CANN_FIX}"
        ) from None


def warn_of_unknown_cann() -> None:
    version = versions()["CANN"]
    if not _release(version):
        message = "Cannot read CANN's version (%s), so it may be too old. %s"
        # Any other scope would import vLLM's distributed code, and with it pick the platform.
        logger.warning_once(message, version, CANN_FIX, scope="process")


def _release(version: str) -> tuple[int, int] | None:
    """Major and minor, as what follows has many forms: 9.1.0, 8.3.RC1, 9.0.0-beta.2."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None


def _version_in(files: Iterable[Path]) -> str:
    for file in files:
        with suppress(OSError):
            if match := re.search(r"^version=(.+)", file.read_text(errors="replace"), re.I | re.M):
                return match[1].strip()
    return "not found"
