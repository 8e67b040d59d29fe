"""Is the installation sound? Imports are late, since any of them may be what is broken."""

import os
from importlib.metadata import entry_points

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
AUTOLOADS = os.environ.get(AUTOLOAD, "1") == "1"  # in the shell; this process turns it off

facts: dict[str, str] = {}


def stack() -> str:
    from vllm_npu_spec.devices import get_device, selection

    selection.check_requested()
    device = get_device()
    facts.update(device=device.name, **device.versions())
    try:
        selection.check_torch_npu()
    except RuntimeError as error:
        if not (AUTOLOADS and entry_points(group="torch.backends", name="torch_npu")):
            raise
        raise RuntimeError(
            f"{error}\n`import torch` loads torch-npu, and so fails before vLLM can say why. "
            f"Export {AUTOLOAD}=0 to get this message there too."
        ) from error
    device.load()
    return device.name


def platform() -> str:
    from vllm_npu_spec.devices import selection

    if rivals := selection.rival_plugins():
        raise RuntimeError(selection.rivalry(rivals))
    from vllm_npu_spec.adapter.refusals.features import check_vllm_version

    check_vllm_version()
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == "vllm_npu_spec.platform":
        return ""
    if not selection.takes_over():
        fix = f"There is no NPU, so set {selection.VARIABLE}=cuda or {selection.VARIABLE}=cpu."
    elif os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu":
        fix = "Unset VLLM_TARGET_DEVICE."
    elif "VLLM_PLUGINS" in os.environ:
        fix = f"Set VLLM_PLUGINS={selection.PLUGIN}."
    else:
        fix = "The plugin's entry point is missing: install the package with pip."
    raise RuntimeError(f"vLLM runs on {type(current_platform).__name__}, not the plugin. {fix}")


def device() -> str:
    import numpy as np

    from vllm_npu_spec.devices import get_device

    device, sent = get_device(), np.arange(1000, dtype=np.int32)
    device.open(0)
    facts.update(chip=device.chip_name())
    (received,) = device.copy_out([device.upload(sent) + 1])()
    if (received != sent + 1).any():
        raise AssertionError("Numbers that were copied to the device came back changed.")
    return ""
