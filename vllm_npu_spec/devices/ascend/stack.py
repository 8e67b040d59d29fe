"""Load torch_npu, or name what is wrong with the installation."""

import os
from importlib import import_module, metadata

from vllm_npu_spec.devices.ascend import binding, versions

TORCH_NPU_VERSION = "2.14.0"


def load() -> None:
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2":
        raise RuntimeError(
            "TASK_QUEUE_ENABLE=2 makes ACL graph capture fail. Unset it, or set it to 1."
        )
    versions.refuse_old_cann()
    # HCCL waits only 120 s for the other ranks by default, and hosts can be minutes apart.
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", "1800")
    if not load_if_installed():
        raise RuntimeError(
            "The Ascend device needs torch-npu, which is not installed. Install the plugin with "
            "its [npu] extra (see docs/install.md), or set VLLM_NPU_SPEC_DEVICE=cpu."
        )
    versions.warn_of_unknown_cann()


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
        versions.refuse_old_cann()  # whose libraries may lack symbols that torch-npu links to
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise RuntimeError(
            f"torch-npu cannot load CANN ({cause}). Install the NPU driver and CANN, then run "
            "`source /usr/local/Ascend/cann/set_env.sh` in this shell."
        ) from None
    return True
