"""Bridge what a quantized checkpoint stores and what vLLM's model classes expect."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig, replace
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from vllm_npu_spec.loading.quantization.config import W8A8Config
from vllm_npu_spec.loading.quantization.formats import (
    INT8_CACHE_TENSORS,
    STATIC_VECTORS,
    Contents,
    unsupported,
)
from vllm_npu_spec.loading.quantization.methods import Int8Linear, add_parameter
from vllm_npu_spec.loading.quantization.names import VISION, canonical, stored_parts
from vllm_npu_spec.loading.rotation import GAIN_TENSOR, adapt_mtp
from vllm_npu_spec.ops.int8 import unpack

LOAD_FORMAT = "w8a8"
NORMS = RMSNorm, GemmaRMSNorm


def add_norm_bias(norm: nn.Module, inputs: Any, out: Any) -> Any:
    return (out[0] + norm.bias, out[1]) if isinstance(out, tuple) else out + norm.bias


@register_model_loader(LOAD_FORMAT)
class W8A8Loader(DefaultModelLoader):
    """Also loads the engine's float model, if it has one, as vLLM would."""

    def __init__(self, load_config: LoadConfig) -> None:
        extra = dict(load_config.model_loader_extra_config)
        self.given: Iterable[tuple[str, Tensor]] | None = extra.pop("weights", None)  # for files
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config=extra))
        self.tensors: dict[str, int] = {}
        # Modules that have a bias only in this checkpoint, with their stored parts.
        self.biased: dict[Any, list[str]] = {}
        self.unbiased: set[str] = set()  # those parts, where the bias was zero and is dropped
        self.tower: dict[str, Tensor] = {}  # its int8 weights and scales, until both have come
        self.waiting: dict[str, Tensor] = {}  # A weight and its scale come in any order.
        self.widened: set[str] = set()  # quantized parts of layers that run in float
        self.rotated_mtp: Contents | None = None  # its checkpoint, if that is what loads

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        quantized, self.path = vllm_config.quant_config, model_config.model
        if quantized and quantized.model == model_config.model:
            self.tensors = quantized.contents.tensors
            if quantized.contents.rotated and model_config is not vllm_config.model_config:
                self.rotated_mtp = quantized.contents
            for name, module in model.named_modules(prefix=getattr(model, "stored_under", "")):
                is_linear = isinstance(module, LinearBase)
                parts = stored_parts((is_linear and module.prefix) or name, self.tensors)
                self._match_bias(module, parts, model_config.dtype)
                if is_linear and not isinstance(module.quant_method, Int8Linear):
                    self._widen(quantized, name, parts)
        return model

    def _widen(self, config: W8A8Config, name: str, parts: list[str]) -> None:
        """A layer runs in float if a part of it is stored so, or if vLLM never quantizes it."""
        for part in parts:
            if scheme := config.scheme_of(part):
                if scheme.vectors != ("weight_scale",):
                    raise unsupported(config.model, f"static scales in the float layer {name}")
                self.widened.add(part)

    def _match_bias(self, module: nn.Module, parts: list[str], dtype: torch.dtype) -> None:
        """Outlier suppression shifts a norm's output, and the next layers' biases shift it back."""
        stored = [f"{part}.bias" in self.tensors for part in parts]
        if isinstance(module, NORMS) and any(stored):
            add_parameter(module, "bias", torch.zeros_like(module.weight))
            self.biased[module] = parts
        elif isinstance(module, LinearBase) and hasattr(module, "quant_bias"):
            module.bias = None  # `quant_bias` includes it.
        elif isinstance(module, LinearBase) and any(stored) and module.bias is None:
            outputs = len(module.weight) * getattr(module.weight, "packed_factor", 1)
            zeros = module.weight.new_zeros(outputs, dtype=dtype)
            add_parameter(module, "bias", zeros, output_dim=0, weight_loader=module.weight_loader)
            vars(module.bias)["is_optional"] = not all(stored)  # A part without one keeps zeros.
            self.biased[module] = parts

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        for module, parts in self.biased.items():
            if not module.bias.any():  # Unshifted norms store zeros, which would cost a launch.
                module.bias = None
                self.unbiased.update(parts)
            elif isinstance(module, NORMS):
                module.register_forward_hook(add_norm_bias)
        if contents := self.rotated_mtp:
            has_head = any(name.endswith("shared_head.head.weight") for name in self.tensors)
            adapt_mtp(model, model_config, contents.has_gain, has_head)

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        stored = super().get_all_weights(model_config, model) if self.given is None else self.given
        yield from self.adapt(stored)
        if self.waiting:
            raise ValueError(
                f"{self.path} has {min(self.waiting)}, but not both the weight and the scale of "
                "that layer. Download it again."
            )

    def _in_float(self, module: str, kind: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """A tower runs in float, however it is stored."""
        if kind == "weight_scale" or (kind == "weight" and not tensor.is_floating_point()):
            self.tower[f"{module}.{kind}"] = tensor.clone()
            if all(f"{module}.{each}" in self.tower for each in ("weight", "weight_scale")):
                scale = self.tower.pop(f"{module}.weight_scale").float().reshape(-1, 1)
                yield f"{module}.weight", self.tower.pop(f"{module}.weight") * scale
        elif kind not in (
            *STATIC_VECTORS,
            "weight_offset",
            "weight_zero_point",
            "input_zero_point",
        ):
            yield f"{module}.{kind}", tensor

    def adapt(self, stored: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Any of the checkpoint's tensors, as the model takes them."""
        waiting = self.waiting
        for name, tensor in stored:
            module, _, kind = name.rpartition(".")
            part = canonical(module)
            if kind == "scale_bias" or name == GAIN_TENSOR or INT8_CACHE_TENSORS.search(name):
                continue  # A device works out the first for itself.
            if self.tensors and VISION.match(name):
                yield from self._in_float(module, kind, tensor)
            elif kind in ("weight_offset", "weight_zero_point"):
                if tensor.any():
                    raise unsupported(self.path, f"asymmetric weights ({name})")
            elif kind in STATIC_VECTORS and f"{part}.{kind}" not in self.tensors:
                continue
            elif kind in ("weight", "weight_scale") and part in self.widened:
                waiting[name] = tensor.clone()
                if f"{module}.weight" in waiting and f"{module}.weight_scale" in waiting:
                    values = waiting.pop(f"{module}.weight")
                    if self.tensors[f"{part}.weight"] == 4:
                        values = unpack(values.view(torch.uint8))
                    scale = waiting.pop(f"{module}.weight_scale").float().reshape(-1, 1)
                    yield f"{module}.weight", values * scale
            elif kind == "deq_scale" and tensor.dtype == torch.int64:
                yield name, tensor.int().view(torch.float32)  # A float16 model stores the bits.
            elif kind in ("bias", "weight_scale") and f"{part}.deq_scale" in self.tensors:
                continue
            elif kind == "bias" and part in self.unbiased:
                if tensor.any():
                    raise ValueError(f"{name} was all zeros at start-up. Restart to change that.")
            elif not module.endswith("norm.module"):
                yield name, tensor
