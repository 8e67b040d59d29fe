"""vLLM's quantization config for both formats: which method each layer gets."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

from vllm_npu_spec.loading.quantization import formats
from vllm_npu_spec.loading.quantization.methods import Int8Experts, Int8Linear, Scheme
from vllm_npu_spec.loading.quantization.names import canonical, stored_parts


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
            parts = stored_parts(prefix, self.contents.tensors)
            if None in map(self.scheme_of, parts):  # The loader widens any other parts.
                return UnquantizedLinearMethod()
            return Int8Linear(self._common_scheme(prefix, parts))
        if isinstance(layer, RoutedExperts):
            base = canonical(prefix)
            parts = [
                f"{base}.{expert}.{part}_proj"
                for expert in range(layer.moe_config.num_experts)
                for part in ("gate", "up", "down")
            ]
            if any(map(self.scheme_of, parts)):
                return Int8Experts(layer.moe_config, self._common_scheme(prefix, parts).bits)
        return None

    def scheme_of(self, part: str) -> Scheme | None:
        """None for a float weight."""
        tensors = self.contents.tensors
        if not (bits := tensors.get(f"{part}.weight")):
            return None
        if f"{part}.deq_scale" in tensors:
            return Scheme(bits, formats.STATIC_VECTORS)
        static = [
            name for name in ("input_scale", "input_zero_point") if f"{part}.{name}" in tensors
        ]
        return Scheme(bits, ("weight_scale", *static))

    def _common_scheme(self, prefix: str, parts: list[str]) -> Scheme:
        scheme, *others = set(map(self.scheme_of, parts))
        if others or scheme is None:
            raise formats.unsupported(self.model, f"different schemes for the parts of {prefix}")
        return scheme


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


@register_quantization_config("gpt_oss_mxfp4")
class WidenedConfig(W8A8Config):
    """No layer is quantized: the model widens its experts as it loads them."""

    def get_name(self) -> str:
        return "gpt_oss_mxfp4"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        is_mxfp4 = hf_quant_cfg.get("quant_method") in ("mxfp4", "gpt_oss_mxfp4")
        return "gpt_oss_mxfp4" if is_mxfp4 and hf_config.model_type == "gpt_oss" else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.model, self.contents = model_name, formats.Contents({}, rotated=False)
