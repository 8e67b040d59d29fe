"""The engine's settings for a model with recurrent state."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_npu_spec.adapter.callers import max_num_seqs_is_default
from vllm_npu_spec.log import logger

STATE_SHARE = 0.25  # of a card: the most that the states take under vLLM's default --max-num-seqs


def configure_recurrent(config: VllmConfig, bytes_per_row: int) -> None:
    cache = config.cache_config
    for feature, flag, is_set in (
        ("ReplaySSM", "--use-replayssm", cache.use_replayssm),
        (
            "stochastic rounding",
            "--enable-mamba-cache-stochastic-rounding",
            config.mamba_config.enable_stochastic_rounding,
        ),
    ):
        if is_set:
            raise ValueError(
                f"vllm-npu-spec does not support {feature} for a model with recurrent state, such "
                f"as {config.model_config.model}. Start without {flag}."
            )
    cache.mamba_block_size = None  # Snapshots lie at the edges of the cache's own blocks.
    _lower_default_requests(config, bytes_per_row)


def _lower_default_requests(config: VllmConfig, bytes_per_row: int) -> None:
    """Each row's state is allocated at start-up, whether or not a request ever takes the row."""
    limits = config.scheduler_config
    if not max_num_seqs_is_default.get():
        return
    try:
        allowed = STATE_SHARE * current_platform.get_device_total_memory()
    except RuntimeError:  # The device has no memory of its own, or this host has no card.
        return
    asked, fewest = limits.max_num_seqs, limits.max_num_active_seqs or 1
    while limits.max_num_seqs > fewest and limits.max_num_seqs * bytes_per_row > allowed:
        limits.max_num_seqs = max(fewest, limits.max_num_seqs // 2)
    if limits.max_num_seqs < asked:
        logger.info(
            "--max-num-seqs becomes %d: at vLLM's default of %d, recurrent state could take "
            "%.1f GiB a card. Give the flag to choose another number.",
            *(limits.max_num_seqs, asked, asked * bytes_per_row / 2**30),
        )
