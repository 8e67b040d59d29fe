"""vLLM's quantization config for both formats: which method each layer gets."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

from vllm_npu_spec.quantization import formats
from vllm_npu_spec.quantization.methods import Int8Experts, Int8Linear

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def stored_names(module: str) -> list[str]:
    """The checkpoint's names for the parts of one of vLLM's modules."""
    parent, dot, leaf = (
        module.removeprefix("draft_model.").replace(".mtp_block", "").rpartition(".")
    )
    return [parent + dot + part for part in FUSED.get(leaf, (leaf,))]


class W8A8Config(QuantizationConfig):
    model: str
    contents: formats.Contents  # Both are set by `maybe_update_config`, which vLLM calls at once.

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "W8A8Config":
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            extras = None if self.widened(prefix) else self._extras(prefix, stored_names(prefix))
            return UnquantizedLinearMethod() if extras is None else Int8Linear(extras)
        if isinstance(layer, RoutedExperts):
            (base,) = stored_names(prefix)
            parts = [
                f"{base}.{expert}.{part}_proj"
                for expert in range(layer.moe_config.num_experts)
                for part in ("gate", "up", "down")
            ]
            return None if self._extras(prefix, parts) is None else Int8Experts(layer.moe_config)
        return None

    def widened(self, module: str) -> list[str]:
        """The dynamic parts of a fused layer that also has float parts, and so runs in float."""
        kinds = {part: self._vectors(part) for part in stored_names(module)}
        if set(kinds.values()) != {None, ("weight_scale",)}:
            return []
        return [part for part, vectors in kinds.items() if vectors]

    def _extras(self, prefix: str, parts: list[str]) -> tuple[str, ...] | None:
        """The vectors that come with the parts' int8 weights. None if they are floats."""
        kinds = {self._vectors(part) for part in parts}
        if len(kinds) > 1:
            raise formats.unsupported(self.model, f"different schemes for the parts of {prefix}")
        return kinds.pop()

    def _vectors(self, part: str) -> tuple[str, ...] | None:
        tensors = self.contents.tensors
        if not tensors.get(f"{part}.weight"):
            return None
        if f"{part}.deq_scale" in tensors:
            return formats.STATIC_VECTORS
        static = [
            name for name in ("input_scale", "input_zero_point") if f"{part}.{name}" in tensors
        ]
        return "weight_scale", *static


@register_quantization_config("ascend")
class ModelSlimConfig(W8A8Config):
    def get_name(self) -> str:
        return "ascend"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """The flag outranks a `quantization_config` left over from the source model."""
        return "ascend" if user_quant == "ascend" else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.model, self.contents = model_name, formats.read_modelslim(model_name, revision)


@register_quantization_config("compressed-tensors")
class CompressedTensorsConfig(W8A8Config):
    def get_name(self) -> str:
        return "compressed-tensors"

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        config = getattr(hf_config, "quantization_config", None)
        config = config or getattr(hf_config, "compression_config", None) or {}
        self.model = model_name
        self.contents = formats.read_compressed_tensors(model_name, revision, config)
