"""The one seam for hardware. Code outside this package never asks which device it has."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_npu_spec.devices.interface import Device


@cache
def get_device() -> "Device":
    """This process's device. Nothing touches the hardware before `Device.open`."""
    from vllm_npu_spec.devices.selection import device_name

    name = device_name()
    if name == "npu":
        from vllm_npu_spec.devices.ascend.device import AscendDevice

        return AscendDevice()
    if name == "cuda":
        from vllm_npu_spec.devices.cuda.device import CudaDevice

        return CudaDevice()
    from vllm_npu_spec.devices.cpu.device import CpuDevice

    return CpuDevice()
