"""RMS norms on the device's kernels. An option that those lack takes vLLM's plain torch code."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.projection import derive
from vllm_npu_spec.ops.packed import Packed

Normed = Tensor | tuple[Tensor, Tensor]  # with a residual, also the sum that was normalised


def _rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Normed:
    kernels = get_device().kernels
    if residual is None:
        return kernels.rms_norm(x, weight, eps)
    return kernels.add_rms_norm(x, residual, weight, eps)


def _of_one_dtype(x: Tensor, residual: Tensor | None, weight: Tensor) -> bool:
    return x.dtype == weight.dtype and (residual is None or residual.dtype == x.dtype)


@RMSNorm.register_oot
class DeviceRMSNorm(RMSNorm):
    # Takes the place of the norm with a residual, where only an int8 layer reads the result.
    packed: Packed[tuple[Any, Tensor]] | None = None

    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        if self.variance_size_override or not _of_one_dtype(x, residual, self.weight):
            return self.forward_native(x, residual)
        if self.packed and residual is not None:
            return self.packed(x, residual)
        return _rms_norm(x, residual, self.weight, self.variance_epsilon)


@GemmaRMSNorm.register_oot
class DeviceGemmaRMSNorm(GemmaRMSNorm):
    """Multiplies by 1 + weight. The kernels take that sum in the model's dtype, not in float32."""

    def process_weights_after_loading(self) -> None:
        derive(self, "gain", self.weight.data + 1)

    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        if not hasattr(self, "gain") or not _of_one_dtype(x, residual, self.gain):
            return self.forward_native(x, residual)
        return _rms_norm(x, residual, self.gain, self.variance_epsilon)
