"""The speculative config: what is served, what is refused, and what follows from it."""

from dataclasses import MISSING, fields

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_npu_spec.config.models import is_served, shape_of
from vllm_npu_spec.config.settings import Settings
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger

# A decode has at most 16 query rows. A draft model's first pass takes one more than the others.
MAX_DRAFTS = {"eagle": 15, "eagle3": 15, "mtp": 7, "draft_model": 14, "ngram": 15, "ngram_gpu": 15}

SUPPORTED_FIELDS = {
    "method",
    "model",
    "subfolder",
    "revision",
    "code_revision",
    "quantization",
    "draft_load_config",
    "max_model_len",
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "enforce_eager",
    "prompt_lookup_min",
    "prompt_lookup_max",
    "draft_tensor_parallel_size",
    "draft_decode_context_parallel_size",
    "use_local_argmax_reduction",  # always on; the drafts are the same either way
    "draft_sample_method",  # Either way, drafts share the target's noise.
    "rejection_sample_method",
    "synthetic_acceptance_rates",
    "synthetic_acceptance_length",
    # vLLM fills these in.
    "target_model_config",
    "target_parallel_config",
    "draft_model_config",
    "draft_parallel_config",
    "resolved_draft_num_redundant_experts",
}
# Refused unless left at the default.
REFUSED_FIELDS = {
    "custom_method",
    "tensor_parallel_size",
    "draft_enable_eplb",
    "moe_backend",
    "attention_backend",
    "kv_cache_dtype",
    "index_share_for_mtp_iteration",
    "draft_lm_head_quantization",
    "parallel_drafting",
    "enable_adaptive_verification",
    "prefill_context_kv_only",
    "speculator_options",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
    "dspark_draft_topk",
    "xpress_topc",
    "fly_window_size",
    "fly_entropy_threshold",
    "fly_entropy_top_k",
}


def draft_counts(config: VllmConfig) -> tuple[int, ...]:
    """The values of k that a step may use. Each has its own graphs."""
    spec, most = config.speculative_config, config.num_speculative_tokens
    counts = {most}
    if spec and spec.num_speculative_tokens_per_batch_size:
        counts |= {min(k, most) for *_, k in spec.num_speculative_tokens_per_batch_size}
    if Settings.of(config).adaptive:
        counts |= {0, 1}
    return tuple(sorted(counts))


def overlap_slack(config: VllmConfig) -> int:
    """How far the scheduler's lengths can run ahead: it counts unread drafts as accepted."""
    return config.num_speculative_tokens * (config.max_concurrent_batches - 1)


def in_lockstep(config: VllmConfig) -> bool:
    """Data-parallel ranks of an MoE model share their experts, and so step together."""
    return config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe


def settle_overlap(config: VllmConfig, device: Device) -> None:
    """How far the host may run ahead of the device."""
    # Any deeper, vLLM may hold a step back for its grammar until a later turn of its loop, while
    # the other ranks wait for that step inside theirs.
    if in_lockstep(config) and config.scheduler_config.async_scheduling_depth > 2:
        config.scheduler_config.async_scheduling_depth = 2
        logger.info("--async-scheduling-depth becomes 2: ranks that share experts step together.")
    # Where attention takes host lengths, running a step ahead costs slack rows.
    spec, limit = config.speculative_config, device.max_decode_rows
    if limit is None or spec is None or not config.scheduler_config.async_scheduling:
        return
    verified, slack = spec.num_speculative_tokens + 1, overlap_slack(config)
    rows = verified + (spec.method == "draft_model") + slack
    if config.parallel_config.decode_context_parallel_size > 1:
        reason = "context parallelism needs exact lengths"
    elif rows > limit:
        reason = f"{spec.num_speculative_tokens} drafts would need {rows} of {limit} query rows"
    # By now vLLM has turned its default into True, which hides an explicit --async-scheduling.
    elif Settings.of(config).force_async or not is_served(config.model_config):
        return
    elif cost := device.costly_slack(shape_of(config.model_config, config), verified, slack):
        reason = f"{cost} (npu_spec.force_async keeps it on)"
    else:
        return
    config.scheduler_config.async_scheduling = False
    logger.info("Async scheduling is off, as %s. A step is still one replay.", reason)


def check_speculation(config: VllmConfig) -> None:
    spec, parallel = config.speculative_config, config.parallel_config
    if spec is None:
        return
    if spec.method not in MAX_DRAFTS:
        raise ValueError(
            f"vllm-npu-spec has no speculative method {spec.method!r}. "
            "Use eagle, eagle3, mtp, draft_model or ngram."
        )
    if not 1 <= spec.num_speculative_tokens <= MAX_DRAFTS[spec.method]:
        raise ValueError(
            f"num_speculative_tokens is {spec.num_speculative_tokens}. For {spec.method}, "
            f"set it between 1 and {MAX_DRAFTS[spec.method]}."
        )
    for field in fields(SpeculativeConfig):
        default = field.default_factory() if field.default_factory is not MISSING else field.default
        default = getattr(default, "default", default)  # pydantic's Field wraps it
        if field.name not in SUPPORTED_FIELDS and getattr(spec, field.name) != default:
            raise _refusal(field.name, "Remove it")
    if spec.rejection_sample_method not in ("standard", "synthetic"):
        raise _refusal(f"rejection_sample_method={spec.rejection_sample_method!r}", "Remove it")
    if (
        spec.max_model_len or config.model_config.max_model_len
    ) < config.model_config.max_model_len:
        raise _refusal("a max_model_len below the target's", "Remove it, or lower --max-model-len")
    if spec.use_multi_module_mtp():
        raise _refusal("several MTP modules", "Set num_speculative_tokens to 1")
    if not spec.method.startswith("ngram"):
        for name, size in (
            ("draft_tensor_parallel_size", parallel.tensor_parallel_size),
            ("draft_decode_context_parallel_size", parallel.decode_context_parallel_size),
        ):
            if getattr(spec, name) not in (None, size):
                raise _refusal(f"a {name} other than the target's", f"Set it to {size}")
    if Settings.of(config).adaptive and in_lockstep(config):
        raise ValueError(
            "npu_spec.adaptive does not work for an MoE model under data parallelism, whose ranks "
            "must draft alike. Turn it off, or use num_speculative_tokens_per_batch_size."
        )


def _refusal(what: str, fix: str) -> ValueError:
    return ValueError(f"vllm-npu-spec does not support {what} in the speculative config. {fix}.")
