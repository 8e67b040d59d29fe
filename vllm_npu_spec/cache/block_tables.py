"""Each request's blocks in each cache group, on the device. R counts rows, and B segments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops.span import Span

NewBlocks = Sequence[list[int]]  # for each group, the ids to append


@dataclass(frozen=True, eq=False)
class CacheGroup:
    """Layers that share a block table."""

    table: Tensor  # [R, columns] int32, by position; block 0 wherever none is allocated
    window: int | None  # Only the blocks of a request's last so many tokens are its own.
    block_size: int

    def readable(self, span: Span, start: Tensor) -> Span:
        """`span` without the blocks behind the window. `start` [B] is its first query's position.

        The scheduler frees those blocks without telling the worker, so their ids may now name
        another request's. The host must know the new lengths too, so the cut follows its bounds,
        and what is left of such blocks reads as block 0.
        """
        if self.window is None:
            return span
        layout, bounds, size, reach = span.layout, span.seq_len_bounds, self.block_size, self.window
        host_lens = np.array(layout.host_lens)

        def dropped(ends: Any) -> Any:
            """Whole blocks, for arrays and tensors alike."""
            lens = layout.lens if isinstance(ends, Tensor) else host_lens
            return (ends - lens - (bounds.slack + reach - 1)).clip(min=0) // size

        last = span.block_table.shape[1] - 1
        width = min((reach + max(layout.host_lens) + bounds.slack) // size + 2, last + 1)
        first = dropped(bounds.device())
        columns = first[:, None] + torch.arange(width, device=first.device)
        is_own = columns >= ((start - (reach - 1)).clamp(min=0) // size)[:, None]
        return replace(
            span,
            block_table=span.block_table.gather(1, columns.clamp(max=last)).where(is_own, 0),
            seq_lens=(span.seq_lens - first * size).int(),
            seq_len_bounds=bounds.map(lambda ends: ends - dropped(ends) * size),
        )


class BlockTables:
    def __init__(
        self, device: Device, windows: list[int | None], shape: tuple[int, int], block_size: int
    ) -> None:
        """A table of `shape` for each group. They are one tensor, so one copy updates them all."""
        self._device, self._tables = device, device.zeros((len(windows), *shape), torch.int32)
        self._filled = np.zeros((len(windows), shape[0]), np.int64)  # columns, on the host
        self.groups = [
            CacheGroup(table, window, block_size)
            for table, window in zip(self._tables, windows, strict=True)
        ]

    def clear(self, row: int) -> None:
        self._tables[:, row].zero_()
        self._filled[:, row] = 0

    def append(self, blocks_by_row: dict[int, NewBlocks]) -> None:
        _, rows, columns = self._tables.shape
        places: list[int] = []
        ids: list[int] = []
        for row, by_group in blocks_by_row.items():
            for group, blocks in enumerate(by_group):
                first = (group * rows + row) * columns + self._filled[group, row]
                places += range(first, first + len(blocks))
                ids += blocks
                self._filled[group, row] += len(blocks)
        if places:
            packed = self._device.upload(np.array([places, ids]))
            self._tables.view(-1).index_copy_(0, packed[0], packed[1].int())
