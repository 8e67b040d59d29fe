"""Which models are served, checked before any weights load."""

from vllm.config import ModelConfig, VllmConfig

from vllm_npu_spec.config.heads import HEADS, check_head
from vllm_npu_spec.devices.interface import Device, ModelShape

ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "DeepseekV3ForCausalLM",
    "Glm4MoeForCausalLM",
)


def check_models(config: VllmConfig, device: Device) -> None:
    spec, models = config.speculative_config, [config.model_config]
    _check_architecture(config.model_config)
    if spec and spec.method in HEADS:
        check_head(spec)
    elif spec and spec.method == "draft_model":
        _check_architecture(spec.draft_model_config)
    if spec and not spec.method.startswith("ngram"):
        models.append(spec.draft_model_config)
    if config.model_config.dtype not in device.dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in device.dtypes)
        raise ValueError(
            f"The {device.name} device cannot run {config.model_config.dtype}. "
            f"Set --dtype to {names}."
        )
    for model in models:
        _check_context_parallelism(model, config)
        device.check_model(shape_of(model, config))


def is_served(model: ModelConfig) -> bool:
    return bool(set(model.architectures) & {*ARCHITECTURES})


def _is_latent(model: ModelConfig) -> bool:
    return bool(getattr(model.hf_text_config, "kv_lora_rank", None))


def _check_architecture(model: ModelConfig) -> None:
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
                f"It generates text with {', '.join(ARCHITECTURES)}."
            )
    if _is_latent(model) and not model.use_mla:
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
    if not _is_latent(model) and parallel.tensor_parallel_size % (kv_heads * size):
        raise ValueError(
            f"{model.model} has {kv_heads} KV heads, so a decode context parallel size of {size} "
            f"needs a --tensor-parallel-size that is a multiple of {kv_heads * size}."
        )


def shape_of(model: ModelConfig, config: VllmConfig) -> ModelShape:
    parallel, text = config.parallel_config, model.hf_text_config
    tp, latent = parallel.tensor_parallel_size, _is_latent(model)
    head_size = text.qk_nope_head_dim if latent else model.get_head_size()
    rope = getattr(text, "rope_parameters", None) or {}
    rotary_size = int(head_size * rope.get("partial_rotary_factor", 1))
    experts = model.get_num_experts() or 0
    expert_ranks = tp * parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    return ModelShape(
        name=model.model,
        max_len=config.model_config.max_model_len,
        heads=text.num_attention_heads // tp * parallel.decode_context_parallel_size,
        kv_heads=1 if latent else max(1, model.get_total_num_kv_heads() // tp),
        head_size=head_size,
        value_size=text.v_head_dim if latent else head_size,
        rotary_size=text.qk_rope_head_dim if latent else rotary_size,
        latent_size=text.kv_lora_rank if latent else 0,
        experts=experts,
        local_experts=experts // expert_ranks,
    )
