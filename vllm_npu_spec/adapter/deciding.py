"""Make the engine's `Decisions`, once the target and the drafter are known to be served."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_npu_spec.adapter.graph_sizes import captured_batch_sizes
from vllm_npu_spec.adapter.int8_cache import choose_int8_cache
from vllm_npu_spec.adapter.settings import Settings, pinned_ways, proof_seconds, switch
from vllm_npu_spec.adapter.vllm_ascend import BINDING, OVERLAP, log_settings
from vllm_npu_spec.decisions import ATTRIBUTE, REREAD_TOKENS, Decisions
from vllm_npu_spec.devices.interface import Device, ModelShape
from vllm_npu_spec.log import logger
from vllm_npu_spec.models.shapes import shape_of
from vllm_npu_spec.spec_decode.fitting import on_drafter_ranks
from vllm_npu_spec.spec_decode.registry import method_of, proposer_of
from vllm_npu_spec.spec_decode.window import choose_window


def decide(config: VllmConfig, device: Device) -> None:
    """vLLM calls this again on each copy of the config, such as the one for a draft model."""
    scheduler, spec = config.scheduler_config, config.speculative_config
    if hasattr(scheduler, ATTRIBUTE):
        return
    settings = Settings.of(config)
    lockstep = config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe
    # Any deeper, vLLM may hold a step back for its grammar until a later turn of its loop, while
    # the other ranks wait for that step inside theirs.
    if lockstep and scheduler.async_scheduling_depth > 2:
        scheduler.async_scheduling_depth = 2
        logger.info("--async-scheduling-depth becomes 2: ranks that share experts step together.")
    if obstacle := scheduler.async_scheduling and _obstacle_to_overlap(config, device):
        logger.info("Each step waits for the one before, as %s. It is still one replay.", obstacle)
    log_settings(config)
    overlap = {True: "side_stream", False: "inline", None: ""}[switch(config, OVERLAP)]
    sizes = captured_batch_sizes(config)
    most_segments = max([scheduler.max_num_seqs, *sizes])
    reread = min(REREAD_TOKENS, max(sizes, default=0) * config.model_config.max_model_len)
    decisions = Decisions(
        draft_counts=_draft_counts(config, settings),
        adaptive=settings.adaptive,
        lookup=settings.lookup and bool(spec and proposer_of(method_of(spec)).has_model),
        draft_window=choose_window(config, settings.draft_window),
        slack=0 if obstacle else _slack(config),
        waits=bool(obstacle),
        graph_sizes=tuple(sizes),
        most_segments=most_segments,
        spare_blocks=device.spare_blocks(most_segments, reread // config.cache_config.block_size),
        grouping_len=_grouping_len(config),
        snapshots=config.model_config.is_hybrid
        and bool(config.cache_config.enable_prefix_caching or config.kv_transfer_config),
        int8_cache=choose_int8_cache(config, settings),
        binds_cpus=bool(switch(config, BINDING)),
        eager_drafter=bool(spec and spec.enforce_eager),
        lockstep=lockstep,
        fused=settings.fused,
        pinned_ways=pinned_ways(settings, device.offers),
        preferred_ways=(("shared_experts", overlap),) if overlap else (),
        proof_seconds=proof_seconds(),
    )
    setattr(scheduler, ATTRIBUTE, decisions)


def _draft_counts(config: VllmConfig, settings: Settings) -> tuple[int, ...]:
    spec, most = config.speculative_config, config.num_speculative_tokens
    counts = {most}
    if spec and spec.num_speculative_tokens_per_batch_size:
        counts |= {min(k, most) for *_, k in spec.num_speculative_tokens_per_batch_size}
    if settings.adaptive:
        # Each has its own graphs, so there are few: a step's tokens double from one to the next.
        counts |= {k for k in (0, 1, min(3, most - 1), 7) if k < most}
    return tuple(sorted(counts))


def _grouping_len(config: VllmConfig) -> int | None:
    model, shards = config.model_config, config.parallel_config.decode_context_parallel_size
    if config.scheduler_config.disable_hybrid_kv_cache_manager or shards > 1:
        return None
    if config.kv_transfer_config:  # The two servers must group alike, whatever their own limits.
        return getattr(model.hf_text_config, "max_position_embeddings", model.max_model_len)
    return model.max_model_len


def _slack(config: VllmConfig) -> int:
    return config.num_speculative_tokens * (config.max_concurrent_batches - 1)


def _obstacle_to_overlap(config: VllmConfig, device: Device) -> str | None:
    """Where attention takes its lengths from the host, running ahead needs slack rows."""
    reasons = (device.overlap_obstacle(*each, _slack(config)) for each in _decodes(config))
    return next(filter(None, reasons), None)


def _decodes(config: VllmConfig) -> Iterator[tuple[ModelShape, int]]:
    """Each model that meets drafts, with the query rows that a request has in its first pass."""
    if (spec := config.speculative_config) is None:
        return
    rows, proposer = spec.num_speculative_tokens + 1, proposer_of(method_of(spec))
    yield shape_of(config.model_config, config), rows
    if proposer.has_model:
        yield (
            shape_of(spec.draft_model_config, on_drafter_ranks(config)),
            rows + proposer.extra_rows,
        )
