"""Detect a quantized checkpoint and check it against the drafter, before any weights load."""

from vllm.config import ModelConfig, VllmConfig

from vllm_npu_spec.loading.quantization.formats import find_description, unsupported
from vllm_npu_spec.loading.quantization.loader import LOAD_FORMAT
from vllm_npu_spec.loading.rotation import check_rotation
from vllm_npu_spec.loading.unloaded import CHECKED_FORMAT
from vllm_npu_spec.models.registry import HEADS


def check_method(method: str) -> None:
    if method not in ("ascend", "compressed-tensors", "gpt_oss_mxfp4"):
        raise unsupported("This model", f"the quantization method {method}")


def configure_quantization(config: VllmConfig) -> None:
    model, spec, load = config.model_config, config.speculative_config, config.load_config
    if model.quantization_config is not None:
        raise unsupported(model.model, "quantization while loading (--quantization-config)")
    _detect(model)
    if config.quant_config is None:
        config.quant_config = VllmConfig.get_quantization_config(model, load)
    quantized = config.quant_config
    if spec and spec.method == "draft_model":
        _detect(spec.draft_model_config)
        quantized = VllmConfig.get_quantization_config(spec.draft_model_config, load) or quantized
    elif spec and spec.method in HEADS:
        _check_head(config)
    if quantized and load.load_format in ("auto", "hf", "safetensors"):
        load.load_format = LOAD_FORMAT
    elif quantized and load.load_format not in (LOAD_FORMAT, CHECKED_FORMAT, "dummy"):
        raise ValueError(
            f"vllm-npu-spec cannot read quantized weights with the {load.load_format} loader. "
            "Start without --load-format."
        )


def _detect(model: ModelConfig) -> None:
    if model.quantization is None and find_description(model.model, model.revision) is not None:
        model.quantization = "ascend"


def _check_head(config: VllmConfig) -> None:
    spec, target = config.speculative_config, config.quant_config
    head = spec.draft_model_config
    if head.model != config.model_config.model:
        _detect(head)
        if head.quantization or (target and spec.method == "mtp"):
            raise ValueError(
                f"vllm-npu-spec cannot serve the head {head.model} with this target. Use a float "
                "Eagle head, or the MTP module in the target's own checkpoint."
            )
    check_rotation(config)
