"""Bridge what a W8A8 checkpoint stores and what vLLM's model classes expect."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig, replace
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from vllm_npu_spec.quantization.config import stored_names
from vllm_npu_spec.quantization.formats import unsupported
from vllm_npu_spec.quantization.methods import add_parameter

LOAD_FORMAT = "w8a8"


def add_norm_bias(norm: nn.Module, inputs: Any, out: Any) -> Any:
    return (out[0] + norm.bias, out[1]) if isinstance(out, tuple) else out + norm.bias


@register_model_loader(LOAD_FORMAT)
class W8A8Loader(DefaultModelLoader):
    """Also loads the engine's float model, if it has one, as vLLM would."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(replace(load_config, load_format="auto"))
        self.tensors: dict[str, bool] = {}

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        quantized = vllm_config.quant_config
        if quantized and quantized.model == model_config.model:
            self.tensors = quantized.contents.tensors
            # vLLM lets a quantized model lack tensors. Only an MTP module, which shares some, may.
            self.enable_weights_track = model_config is vllm_config.model_config
            for name, module in model.named_modules():
                self._match_bias(module, stored_names(name), model_config.dtype)
        return model

    def _match_bias(self, module: nn.Module, parts: list[str], dtype: torch.dtype) -> None:
        """Outlier suppression shifts a norm's output, and the next layers' biases shift it back."""
        stored = any(f"{part}.bias" in self.tensors for part in parts)
        if isinstance(module, RMSNorm) and stored:
            add_parameter(module, "bias", torch.zeros_like(module.weight))
            module.register_forward_hook(add_norm_bias)
        elif isinstance(module, LinearBase) and hasattr(module, "quant_bias"):
            module.bias = None  # `quant_bias` includes it.
        elif isinstance(module, LinearBase) and stored and module.bias is None:
            zeros = module.weight.new_zeros(len(module.weight), dtype=dtype)
            add_parameter(module, "bias", zeros, output_dim=0, weight_loader=module.weight_loader)

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().get_all_weights(model_config, model):
            module, _, kind = name.rpartition(".")
            if kind in ("weight_offset", "weight_zero_point"):
                if tensor.any():
                    raise unsupported(model_config.model, f"asymmetric weights ({name})")
            elif kind == "deq_scale" and tensor.dtype == torch.int64:
                yield name, tensor.int().view(torch.float32)  # A float16 model stores the bits.
            elif kind in ("bias", "weight_scale") and f"{module}.deq_scale" in self.tensors:
                continue
            elif not module.endswith("norm.module"):
                yield name, tensor
