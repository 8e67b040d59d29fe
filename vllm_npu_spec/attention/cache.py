"""The paged KV cache of all layers, the target's and the draft's."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.attention.mla import LatentAttention
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.devices.span import KVCache


def attention_layers(model: VllmModule) -> list[VllmModule]:
    return [layer for layer in model.modules() if isinstance(layer, Attention | LatentAttention)]


class PagedCache:
    """All layers share one block table, so a sliding window hides keys but frees no block."""

    def __init__(
        self, device: Device, models: Sequence[VllmModule], block_size: int, dtype: torch.dtype
    ) -> None:
        self.device, self.block_size, self.dtype = device, block_size, dtype
        self.layers = [layer for model in models for layer in attention_layers(model)]

    def layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return {
            layer.layer_name: FullAttentionManager.layer_config(
                AttentionSpec(
                    block_size=self.block_size,
                    num_kv_heads=layer.num_kv_heads,
                    head_size=layer.head_size,
                    head_size_v=layer.head_size_v,
                    dtype=self.dtype,
                )
            )
            for layer in self.layers
        }

    def _page_shapes(self) -> list[torch.Size]:
        return [
            torch.Size((self.block_size, layer.num_kv_heads, width))
            for layer in self.layers
            for width in (layer.head_size, layer.head_size_v)
        ]

    def nbytes(self, num_blocks: int, spare: int = 0) -> int:
        sizes = [shape.numel() for shape in self._page_shapes()]
        return (num_blocks * sum(sizes) + spare * max(sizes)) * self.dtype.itemsize

    def allocate(self, num_blocks: int, spare: int) -> None:
        """Zeros, since attention may read past a request's keys and must find them finite.

        No id names a spare block, so those of one tensor can overlap the next tensor.
        """
        size = self.nbytes(num_blocks, spare) // self.dtype.itemsize
        pool, start, tensors = self.device.zeros((size,), self.dtype), 0, []
        for shape in self._page_shapes():
            tensors.append(
                pool[start : start + (num_blocks + spare) * shape.numel()].view(-1, *shape)
            )
            start += num_blocks * shape.numel()
        for layer, key, value in zip(self.layers, tensors[::2], tensors[1::2], strict=True):
            layer.kv_cache = KVCache(key, value)

    def release(self) -> None:
        for layer in self.layers:
            layer.kv_cache = None

    def zero_blocks(self, blocks: list[int]) -> None:
        index = self.device.upload(np.array(blocks))
        for layer in self.layers:
            for pages in layer.kv_cache:
                pages.index_fill_(0, index, 0)

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        source, target = self.device.upload(np.array(pairs).T.copy())
        for layer in self.layers:
            for pages in layer.kv_cache:
                pages.index_copy_(0, target, pages[source])
