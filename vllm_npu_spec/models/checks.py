"""Which models are served, checked before any weights load.

A family in the registry has tests. Any other of vLLM's decoders is served too, unless it needs a
feature that the plugin lacks: its config shows that here, or its layers do in `standard.py`.
"""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger
from vllm_npu_spec.models.registry import TARGETS
from vllm_npu_spec.models.shapes import is_latent, shape_of


def check_target(config: VllmConfig, device: Device) -> None:
    model, spec = config.model_config, config.speculative_config
    check_architecture(model)
    needs_states = spec and spec.uses_aux_hidden_states
    if needs_states and not hasattr(_class_of(model), "set_aux_hidden_state_layers"):
        raise ValueError(
            f"vLLM's {model.architecture} does not return the inner hidden states that a head "
            f"for {spec.method} reads. Use draft_model, eagle or ngram."
        )
    if model.dtype not in device.dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in device.dtypes)
        raise ValueError(
            f"The {device.name} device cannot run {model.dtype}. Set --dtype to {names}."
        )
    if (length := device.usable_length(model.max_model_len)) < model.max_model_len:
        logger.info("--max-model-len becomes %d, which leaves attention room for drafts.", length)
        model.max_model_len = length
    check_shape(model, config, device)


def check_shape(model: ModelConfig, config: VllmConfig, device: Device) -> None:
    """Of the target or of its drafter."""
    _check_context_parallelism(model, config)
    device.check_model(shape_of(model, config))


def is_listed(model: ModelConfig) -> bool:
    return model.architecture in TARGETS


def is_served(model: ModelConfig) -> bool:
    return not any(_missing_features(model))


def refusal(feature: str, model: ModelConfig) -> ValueError:
    return ValueError(
        f"vllm-npu-spec does not support {feature}, so it cannot serve {model.model} "
        f"({model.architecture}). Use another model: docs/models.md lists the tested ones."
    )


def _class_of(model: ModelConfig) -> type:
    return model.registry.resolve_model_cls(model.architectures, model)[0]


def _missing_features(model: ModelConfig) -> Iterator[str]:
    if model.runner_type == "pooling":
        yield "pooling models"
    if is_listed(model):
        return
    text = model.hf_text_config
    features = {
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": model.is_diffusion,
        "the recurrent layers of this hybrid or attention-free model": model.is_hybrid
        or model.is_attention_free,
        "this kind of sparse attention (index_topk)": hasattr(text, "index_topk"),
        "a soft cap on attention scores": getattr(text, "attn_logit_softcapping", None),
        "chunked local attention": model.attention_chunk_size,
        "ALiBi": model.uses_alibi,
        "latent attention outside vLLM's MLA layer": is_latent(model) and not model.is_deepseek_mla,
        "models that vLLM builds from transformers' modules": model.using_transformers_backend(),
    }
    yield from (feature for feature, is_needed in features.items() if is_needed)
    if "nvidia" in _class_of(model).__module__.split("."):
        yield "models that vLLM builds from its CUDA kernels"


def check_architecture(model: ModelConfig) -> None:
    """Of the target or of a draft model."""
    for feature in _missing_features(model):
        raise refusal(feature, model)
    if not is_listed(model):
        logger.warning_once(
            "vllm-npu-spec has no test of the architecture %s. It is served as vLLM builds it: "
            "compare some outputs with transformers' before you rely on it.",
            model.architecture,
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
