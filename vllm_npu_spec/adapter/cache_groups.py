"""Show vLLM's scheduler our cache groups, each as one layer of the size of a whole block."""

from dataclasses import replace

import torch
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig

from vllm_npu_spec.adapter.snapshots import SnapshotManager
from vllm_npu_spec.cache.pool import Cache


def layer_configs(cache: Cache, shards: int) -> dict[str, KVCacheLayerConfig]:
    """`shards` is the size of decode context parallelism."""
    spec = AttentionSpec(
        block_size=cache.block_size,
        num_kv_heads=1,
        head_size=cache.nbytes(1) // cache.block_size,
        head_size_v=0,
        dtype=torch.uint8,
    )
    configs = {
        f"groups.{index}": FullAttentionManager.layer_config(spec)
        if window is None
        # After a KV transfer a prompt's last token is computed again, and sees one more key.
        else SlidingWindowManager.layer_config(spec, sliding_window=window + 1)
        for index, (window, _) in enumerate(cache.groupings)
    }
    if cache.snapshots:
        # With a second dtype in the pool, vLLM has each new block of keys zeroed.
        tokens, width = spec.block_size * shards, spec.head_size // (4 * shards)
        words = replace(
            spec, block_size=tokens, head_size=width, dtype=torch.int32, dcp_sharded=False
        )
        configs[f"groups.{len(configs)}"] = SnapshotManager.layer_config(
            words, parts=cache.snapshots.num_blocks, other_groups=len(configs)
        )
    return configs


class GroupForEachLayer(DefaultKVCacheConfigBuilder):
    """vLLM's own builder would merge the groups that have one window."""

    def get_kv_cache_groups(
        self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        return [KVCacheGroup.from_layers({name: each}) for name, each in layer_configs.items()]
