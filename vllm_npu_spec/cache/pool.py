"""The memory behind what the layers keep, the target's and the draft's."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from vllm_npu_spec.cache.declarations import Pages, Stateful
from vllm_npu_spec.devices.interface import Device


class Cache:
    """All layers share one block table, so a sliding window hides keys but frees no block.

    Per-row state is allocated at once, so that the memory profile counts it beside the weights.
    """

    def __init__(
        self,
        device: Device,
        layers: Mapping[str, Stateful],
        num_rows: int,
        block_size: int,
        dtype: torch.dtype,
    ) -> None:
        self.device, self.layers, self.block_size, self.dtype = device, layers, block_size, dtype
        try:
            for layer in layers.values():
                layer.state = {
                    name: device.zeros((num_rows, *kept.shape), kept.dtype)
                    for name, kept in layer.per_row.items()
                }
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"The recurrent state of {num_rows - 1} requests does not fit beside the weights. "
                "Lower --max-num-seqs, or raise --tensor-parallel-size."
            ) from error
        # The layer, the name in its state, and the shape of one page, for each paged tensor.
        self._page_shapes = [
            (layer, name, torch.Size((block_size, layer.pages.heads, width)))
            for layer in layers.values()
            if layer.pages
            for name, width in layer.pages.widths.items()
        ]

    def layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """For the scheduler, which needs only the size of a page."""
        layers = self.layers.items()
        return {name: self._config(layer.pages) for name, layer in layers if layer.pages}

    def _config(self, pages: Pages) -> KVCacheLayerConfig:
        first, *others = pages.widths.values()
        spec = AttentionSpec(
            block_size=self.block_size,
            num_kv_heads=pages.heads,
            head_size=first,
            head_size_v=sum(others),
            dtype=self.dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def nbytes(self, num_blocks: int, spare: int = 0) -> int:
        sizes = [shape.numel() for *_, shape in self._page_shapes]
        return (num_blocks * sum(sizes) + spare * max(sizes)) * self.dtype.itemsize

    def allocate(self, num_blocks: int, spare: int, alignment: int = 1) -> None:
        """Zeros, since attention may read past a request's keys and must find them finite.

        No id names a spare block, so those of one tensor can overlap the next tensor. The first
        tensor's address is a multiple of `alignment`.
        """
        size = (self.nbytes(num_blocks, spare) + alignment - 1) // self.dtype.itemsize
        pool = self.device.zeros((size,), self.dtype)
        start = -pool.data_ptr() % alignment // self.dtype.itemsize if alignment > 1 else 0
        for layer, name, shape in self._page_shapes:
            end = start + (num_blocks + spare) * shape.numel()
            layer.state[name] = pool[start:end].view(-1, *shape)
            start += num_blocks * shape.numel()

    def release(self) -> None:
        for layer, name, _ in self._page_shapes:
            layer.state.pop(name, None)

    def named_pages(self) -> dict[str, Tensor]:
        return {
            f"{layer_name}.{name}": layer.state[name]
            for layer_name, layer in self.layers.items()
            if layer.pages
            for name in layer.pages.widths
        }

    def paged_tensors(self) -> list[Tensor]:
        return list(self.named_pages().values())

    def zero_blocks(self, blocks: list[int]) -> None:
        """On Ascend, `index_fill_` would copy the whole tensor."""
        index = self.device.upload(np.array(blocks))
        for pages in self.paged_tensors():
            pages.index_copy_(0, index, pages.new_zeros(len(blocks), *pages.shape[1:]))

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        source, target = self.device.upload(np.array(pairs).T.copy())
        for pages in self.paged_tensors():
            pages.index_copy_(0, target, pages[source])
