"""Load torch_npu, or name what is wrong with the installation."""

import os
from importlib import import_module, metadata

from vllm_npu_spec.devices.ascend import binding

TORCH_NPU_VERSION = "2.14.0"


def load() -> None:
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2":
        raise RuntimeError(
            "TASK_QUEUE_ENABLE=2 makes ACL graph capture fail. Unset it, or set it to 1."
        )
    if not load_if_installed():
        raise RuntimeError(
            "The Ascend device needs torch-npu, which is not installed. Install the plugin with "
            "its [npu] extra (see docs/install.md), or set VLLM_NPU_SPEC_DEVICE=cpu."
        )


def load_if_installed() -> bool:
    try:
        version = metadata.version("torch-npu")
    except metadata.PackageNotFoundError:
        return False
    if not version.startswith(TORCH_NPU_VERSION):
        raise RuntimeError(
            f"torch-npu {version} is installed. Install torch-npu=={TORCH_NPU_VERSION}."
        )
    binding.BINDING.check_torch_build()
    os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    try:
        import_module("torch_npu")
    except (ImportError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise RuntimeError(
            f"torch-npu cannot load CANN ({cause}). Install the NPU driver and CANN, then run "
            "`source /usr/local/Ascend/cann/set_env.sh` in this shell."
        ) from None
    return True
