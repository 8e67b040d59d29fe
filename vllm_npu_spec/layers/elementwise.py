"""Norm, activation and rotary embedding, on the device's kernels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_npu_spec.devices import get_device


@RMSNorm.register_oot
class DeviceRMSNorm(RMSNorm):
    # Takes the place of the norm with a residual, where only an int8 layer reads the result.
    quantizing: Callable[[Tensor, Tensor], tuple[Any, Tensor]] | None = None

    def forward_oot(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        kernels = get_device().kernels
        if residual is None:
            return kernels.rms_norm(x, self.weight, self.variance_epsilon)
        if self.quantizing:
            return self.quantizing(x, residual)
        return kernels.add_rms_norm(x, residual, self.weight, self.variance_epsilon)


@SiluAndMul.register_oot
class DeviceSiluAndMul(SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return get_device().kernels.swiglu(x)


class DeviceRope:
    """The kinds of scaling differ only in the table that they build."""

    cos_sin_cache: Tensor
    head_size: int
    is_neox_style: bool

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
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
    "YaRNScalingRotaryEmbedding",
    "DeepseekScalingRotaryEmbedding",
):
    _base = getattr(rotary_embedding, _name)
    _base.register_oot(type(f"Device{_name}", (DeviceRope, _base), {}), name=_name)
