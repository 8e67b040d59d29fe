"""Norm, activation and rotary embedding, on the device's kernels.

An option that the kernels lack takes vLLM's plain torch code, as every layer not named here does.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from vllm_npu_spec.devices import get_device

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
    quantizing: Callable[[Tensor, Tensor], tuple[Any, Tensor]] | None = None

    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        if self.variance_size_override or not _of_one_dtype(x, residual, self.weight):
            return self.forward_native(x, residual)
        if self.quantizing and residual is not None:
            return self.quantizing(x, residual)
        return _rms_norm(x, residual, self.weight, self.variance_epsilon)


@GemmaRMSNorm.register_oot
class DeviceGemmaRMSNorm(GemmaRMSNorm):
    """Multiplies by 1 + weight. The kernels take that sum in the model's dtype, not in float32."""

    gain: Tensor | None = None

    def process_weights_after_loading(self) -> None:
        self.gain = self.weight.data + 1

    def forward_oot(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        if self.gain is None or not _of_one_dtype(x, residual, self.gain):
            return self.forward_native(x, residual)
        return _rms_norm(x, residual, self.gain, self.variance_epsilon)


@SiluAndMul.register_oot
class DeviceSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return get_device().kernels.swiglu(x)


class DeviceRope:
    """The kinds of scaling differ only in the table that they build."""

    cos_sin_cache: Tensor
    head_size: int
    is_neox_style: bool
    forward_native: Callable[..., Any]

    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, *more: Any, **named: Any
    ) -> tuple[Tensor, Tensor | None]:
        if key is None or more or named or query.dtype != self.cos_sin_cache.dtype:
            return self.forward_native(positions, query, key, *more, **named)
        rotated_query, rotated_key = get_device().kernels.rope(
            positions,
            query.flatten(1),
            key.flatten(1),
            self.cos_sin_cache,
            self.head_size,
            self.is_neox_style,
        )
        return rotated_query.view(query.shape), rotated_key.view(key.shape)


for _name in (
    "RotaryEmbedding",
    "Llama3RotaryEmbedding",
    "LinearScalingRotaryEmbedding",
    "NTKScalingRotaryEmbedding",
    "DynamicNTKScalingRotaryEmbedding",
    "DynamicNTKAlphaRotaryEmbedding",
    "YaRNScalingRotaryEmbedding",
    "DeepseekScalingRotaryEmbedding",
):
    _base = getattr(rotary_embedding, _name)
    _base.register_oot(type(f"Device{_name}", (DeviceRope, _base), {}), name=_name)
