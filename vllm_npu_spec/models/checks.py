"""Which models are served, checked before any weights load."""

from vllm.config import ModelConfig, VllmConfig

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.models.registry import TARGETS
from vllm_npu_spec.models.shapes import is_latent, shape_of


def check_target(config: VllmConfig, device: Device) -> None:
    check_architecture(config.model_config)
    if config.model_config.dtype not in device.dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in device.dtypes)
        raise ValueError(
            f"The {device.name} device cannot run {config.model_config.dtype}. "
            f"Set --dtype to {names}."
        )
    check_shape(config.model_config, config, device)


def check_shape(model: ModelConfig, config: VllmConfig, device: Device) -> None:
    """Of the target or of its drafter."""
    _check_context_parallelism(model, config)
    device.check_model(shape_of(model, config))


def is_served(model: ModelConfig) -> bool:
    return bool(set(model.architectures) & {*TARGETS})


def check_architecture(model: ModelConfig) -> None:
    kinds = {
        "multimodal models": model.is_multimodal_model,
        "pooling models": model.runner_type == "pooling",
        "hybrid and attention-free models": model.is_hybrid or model.is_attention_free,
        "sparse attention (index_topk)": hasattr(model.hf_text_config, "index_topk"),
        f"the architecture {model.architectures}": not is_served(model),
    }
    for kind, applies in kinds.items():
        if applies:
            raise ValueError(
                f"vllm-npu-spec does not support {kind}, so it cannot serve {model.model}. "
                f"It generates text with {', '.join(TARGETS)}."
            )
    if is_latent(model) and not model.use_mla:
        raise ValueError(
            "vllm-npu-spec serves this model only with its latent cache. Unset VLLM_MLA_DISABLE."
        )


def _check_context_parallelism(model: ModelConfig, config: VllmConfig) -> None:
    parallel = config.parallel_config
    size = parallel.decode_context_parallel_size
    if size == 1:
        return
    if model.get_sliding_window():
        raise ValueError(
            f"{model.model} has a sliding window, which decode context parallelism cannot serve. "
            "Drop --decode-context-parallel-size."
        )
    kv_heads = model.get_total_num_kv_heads()
    if not is_latent(model) and parallel.tensor_parallel_size % (kv_heads * size):
        raise ValueError(
            f"{model.model} has {kv_heads} KV heads, so a decode context parallel size of {size} "
            f"needs a --tensor-parallel-size that is a multiple of {kv_heads * size}."
        )
