"""SwiGLU on the device's kernel."""

from torch import Tensor
from vllm.model_executor.layers.activation import SiluAndMul

from vllm_npu_spec.devices import get_device


@SiluAndMul.register_oot
class DeviceSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return get_device().kernels.swiglu(x)
