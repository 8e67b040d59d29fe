"""Fit a drafter to its target's ranks and context. Neither can change the output."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.log import logger

LEARNED_POSITIONS = ("wpe", "embed_positions")  # the names of such tables in vLLM's decoders
EXTRACTION = "extract_hidden_states"  # The method has a config of its own, but no model.


def fit_drafter(config: VllmConfig) -> None:
    """Runs again on a config that it has already changed, and on a draft model's own."""
    spec = config.speculative_config
    draft = spec and spec.draft_model_config
    if draft is None or draft is spec.target_model_config or spec.method == EXTRACTION:
        return
    if config.model_config is not draft:
        _keep_context(config)
        _share_dtype(spec)
        _choose_ranks(config)


def _share_dtype(spec: SpeculativeConfig) -> None:
    """vLLM keeps a bfloat16 block head as it is beside a float16 target."""
    draft, dtype = spec.draft_model_config, spec.target_model_config.dtype
    if draft.dtype != dtype:
        draft.dtype = dtype
        logger.info("The drafter runs in %s after all, as it shares the target's cache.", dtype)


def _keep_context(config: VllmConfig) -> None:
    """vLLM has cut the whole server's context to the drafter's, before any hook of a platform."""
    spec, target, cache = config.speculative_config, config.model_config, config.cache_config
    draft, limit = spec.draft_model_config, spec.speculator_config.max_model_len
    wanted = draft.spec_target_max_model_len
    if target.max_model_len != limit or limit >= wanted:
        return
    target.max_model_len = draft.max_model_len = wanted
    if cache.mamba_block_size == limit and not cache.enable_prefix_caching:  # vLLM derived it.
        cache.mamba_block_size = wanted
    logger.warning(
        "max_model_len stays %d after all. Past the drafter's %d tokens only acceptance may fall.",
        wanted,
        limit,
    )


def _choose_ranks(config: VllmConfig) -> None:
    """Shard the drafter like the target where it divides, whatever sizes were asked for."""
    spec, parallel = config.speculative_config, config.parallel_config
    draft, ranks = spec.draft_model_config, parallel.tensor_parallel_size
    context_ranks = parallel.decode_context_parallel_size
    size = ranks if _divides(draft, ranks) else 1
    if size != ranks and (draft.is_moe or context_ranks > 1):
        what = "with experts" if draft.is_moe else "under --decode-context-parallel-size"
        raise ValueError(
            f"The drafter {draft.model} does not divide over {ranks} ranks, and cannot be "
            f"replicated {what}. Use another drafter or --tensor-parallel-size."
        )
    asked = spec.draft_tensor_parallel_size, spec.draft_decode_context_parallel_size
    if size != ranks:
        logger.info_once("The drafter does not divide over %d ranks, so each holds it all.", ranks)
    elif asked != (ranks, context_ranks):
        logger.info(
            "The drafter is sharded like the target, over %d ranks. Its drafts are the same as "
            "with the smaller size that was asked for.",
            ranks,
        )
    spec.draft_decode_context_parallel_size = context_ranks
    if spec.draft_tensor_parallel_size != size:
        spec.draft_tensor_parallel_size = size
        spec.draft_parallel_config = SpeculativeConfig.create_draft_parallel_config(
            parallel, size, draft
        )


def _divides(model: ModelConfig, ranks: int) -> bool:
    text, kv_heads = model.hf_text_config, model.get_total_num_kv_heads()
    vocab = getattr(text, "draft_vocab_size", None) or model.get_vocab_size()
    sizes = text.num_attention_heads, getattr(text, "intermediate_size", 0), pad_vocab_size(vocab)
    # Ranks may also share a KV head.
    return all(n % ranks == 0 for n in sizes) and max(kv_heads, ranks) % min(kv_heads, ranks) == 0


def on_drafter_ranks(config: VllmConfig) -> VllmConfig:
    """The config with the drafter's own parallelism: a dense one has no experts to spread."""
    config, own = copy.copy(config), config.speculative_config.draft_parallel_config
    parallel = config.parallel_config = copy.copy(config.parallel_config)
    parallel.tensor_parallel_size = own.tensor_parallel_size
    parallel.enable_expert_parallel = own.enable_expert_parallel
    parallel.dbo_schedule = None  # vLLM derived it from those two, and does so again.
    return config


@contextmanager
def drafter_ranks(config: VllmConfig) -> Iterator[None]:
    """For building the drafter. vLLM's layers read the group's size once, as they are built."""
    spec, ranks = config.speculative_config, config.parallel_config.tensor_parallel_size
    if spec is None or spec.draft_parallel_config.tensor_parallel_size == ranks:
        yield
        return
    destroy_model_parallel()
    ensure_model_parallel_initialized(1, 1)
    yield
    destroy_model_parallel()
    ensure_model_parallel_initialized(ranks, 1)


def cover_context(drafter: VllmModule, max_len: int) -> None:
    """Positions past the drafter's own limit get its last rotation, or its last embedding."""
    for name, layer in drafter.named_modules():
        if getattr(layer, "cos_sin_cache", None) is not None:
            layer.cos_sin_cache = _lengthened(layer.cos_sin_cache, max_len)
        elif isinstance(layer, nn.Embedding) and name.endswith(LEARNED_POSITIONS):
            rows = max_len + getattr(layer, "offset", 0)  # OPT's positions start at row 2.
            layer.weight.data = _lengthened(layer.weight.data, rows)


def _lengthened(table: Tensor, rows: int) -> Tensor:
    if len(table) >= rows:
        return table
    return torch.cat([table, table[-1:].expand(rows - len(table), -1)])
