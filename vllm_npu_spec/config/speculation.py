"""The numbers that follow from the speculative config."""

from vllm.config import VllmConfig

from vllm_npu_spec.config.settings import Settings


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
