"""Rotary embeddings on the device's kernel. What it lacks takes vLLM's plain torch code."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers import rotary_embedding

from vllm_npu_spec.devices import get_device


class DeviceRope:
    """The kinds of scaling differ only in the table that they build."""

    cos_sin_cache: Tensor
    head_size: int
    is_neox_style: bool
    forward_native: Callable[..., Any]
    is_in_tower = False  # Its sizes may not suit the kernel, which the text model would then lose.

    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, *more: Any, **named: Any
    ) -> tuple[Tensor, Tensor | None]:
        # A picture's positions have three axes.
        is_plain = positions.dim() == 1 and not (more or named or self.is_in_tower)
        if key is None or not is_plain or query.dtype != self.cos_sin_cache.dtype:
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
    "MRotaryEmbedding",
):
    _base = getattr(rotary_embedding, _name)
    _base.register_oot(type(f"Device{_name}", (DeviceRope, _base), {}), name=_name)
