"""The versions of CANN and the driver, read from their files so that a broken stack has them."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vllm_npu_spec.devices.ascend import binding

DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")


def versions() -> dict[str, str]:
    found = {"CANN": "not found: ASCEND_HOME_PATH is unset", "driver": _version_in([DRIVER_INFO])}
    if home := os.environ.get("ASCEND_HOME_PATH"):
        patterns = "ascend_*_install.info", "*/ascend_*_install.info"
        found["CANN"] = _version_in(path for p in patterns for path in sorted(Path(home).glob(p)))
    if binding.BINDING.device_type != "npu":
        found["hardware"] = "none: the NPU is simulated on the CPU"
    return found


def _version_in(files: Iterable[Path]) -> str:
    for file in files:
        with suppress(OSError):
            if match := re.search(r"^version=(.+)", file.read_text(errors="replace"), re.I | re.M):
                return match[1].strip()
    return "not found"
