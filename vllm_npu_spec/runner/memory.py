"""How much memory is left for the KV cache, once the largest step and the graphs have theirs."""

from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.runner.graphs import CapturedGraphs
from vllm_npu_spec.runner.launcher import Launcher
from vllm_npu_spec.runner.pictures import Pictures
from vllm_npu_spec.runner.prompt_logprobs import ROWS_AT_A_TIME
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.state.batch import Batch, Segment

MIB = 1 << 20


def kv_cache_bytes(launcher: Launcher, pictures: Pictures | None) -> int:
    config, device, cache = launcher.config, launcher.device, launcher.step.cache
    if asked := config.cache_config.kv_cache_memory_bytes:
        return asked
    max_requests, max_len = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
    shards = config.parallel_config.decode_context_parallel_size
    blocks = cache.most_blocks(max_len // shards, config.max_in_flight_tokens)
    need = range(cache.nbytes(blocks + 1), cache.nbytes(blocks * max_requests + 1))
    share = config.cache_config.resolved_gpu_memory_utilization
    free = device.kv_cache_bytes(lambda: _profile_run(launcher, cache, pictures), share, need)
    free -= cache.nbytes(0, launcher.decisions.spare_blocks)
    if free < cache.nbytes(2) and config.cache_config.num_gpu_blocks_override is None:
        raise ValueError(
            f"No memory is left for the KV cache: the engine is {(need.start - free) // MIB} MiB "
            "short of one request of full length. Raise --gpu-memory-utilization or "
            "--tensor-parallel-size, or lower --max-num-seqs, --max-num-batched-tokens or "
            "--max-cudagraph-capture-size."
            + " --language-model-only skips the tower."
            * bool(pictures)
        )
    return max(free, 0)


def _prefill(launcher: Launcher, chunks: list[int]) -> None:
    """The costliest prefill: with prompt logprobs, and a long history behind its last chunk."""
    step, device, config = launcher.step, launcher.device, launcher.config
    room = config.model_config.max_model_len - chunks[-1]
    late = chunks[-1] > step.target.state.max_decode_query
    starts = [0] * (len(chunks) - 1) + [
        min(step.target.state.costliest_history, room) if late else 0
    ]
    batch, row = Batch.build(device, config.num_speculative_tokens, 0, chunks, 0), step.rows.padding
    segments = [
        Segment(row, row, at, tokens_before=at, first_sampled=n - 1)
        for at, n in zip(starts, chunks, strict=True)
    ]
    batch.fill(device, segments, row)
    hidden = step(batch, Variant.FULL, {}).verified.hidden
    logits = step.target.model.compute_logits(hidden[:ROWS_AT_A_TIME])
    step.sampler.logprobs.of_prompt(logits, logits.argmax(-1), asked=1)


def _profile_run(launcher: Launcher, cache: Cache, pictures: Pictures | None) -> CapturedGraphs:
    """Run the largest prefill and the largest decode, then capture every graph on trial."""
    config = launcher.config
    k, limits = config.num_speculative_tokens, config.scheduler_config
    tokens, longest = limits.max_num_batched_tokens, config.model_config.max_model_len - 1
    chunks = [min(longest, tokens - first) for first in range(0, tokens, longest)]
    requests = limits.max_num_active_seqs or limits.max_num_seqs
    chunks = sorted(chunks[:requests])
    # Padding reads only block 0, but Ascend counts blocks against the lengths.
    history = min(launcher.step.target.state.costliest_history, longest)
    cache.allocate(1, (tokens + history) // cache.block_size + 1 + launcher.decisions.spare_blocks)

    if pictures:
        pictures.profile()
    _prefill(launcher, chunks)
    if history and chunks[-1] + history > longest:  # So long a chunk leaves no room for a history.
        _prefill(launcher, [min(chunks[-1], longest // 2 + 1)])
    launcher.warm_up(launcher.decode_batch(requests, k), Variant.FULL)
    for key in launcher.graph_keys():
        launcher.capture(key)

    graphs = launcher.graphs
    launcher.drop_graphs()
    cache.release()
    if pictures:
        pictures.reset()
    return graphs
