"""What one rank's kernels see of a model, from its config."""

from vllm.config import ModelConfig, VllmConfig

from vllm_npu_spec.devices.interface import ModelShape
from vllm_npu_spec.models.registry import family_of


def is_latent(model: ModelConfig) -> bool:
    return bool(getattr(model.hf_text_config, "kv_lora_rank", None))


def shape_of(model: ModelConfig, config: VllmConfig) -> ModelShape:
    parallel, text = config.parallel_config, model.hf_text_config
    tp, latent = parallel.tensor_parallel_size, is_latent(model)
    head_size = text.qk_nope_head_dim if latent else model.get_head_size()
    rope = getattr(text, "rope_parameters", None) or {}
    rotary_size = int(head_size * rope.get("partial_rotary_factor", 1))
    experts = model.get_num_experts() or 0
    expert_ranks = tp * parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    usual = ModelShape(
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
        context_shards=parallel.decode_context_parallel_size,
    )
    return family_of(model).shape(model, config, usual)
