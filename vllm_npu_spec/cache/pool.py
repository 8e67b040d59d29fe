"""The memory behind what the layers keep, the target's and the draft's."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.cache.block_tables import BlockTables
from vllm_npu_spec.cache.declarations import PagedTensor, Stateful
from vllm_npu_spec.cache.grouping import Grouping, lanes_of
from vllm_npu_spec.cache.snapshots import Snapshots
from vllm_npu_spec.cache.stack import WORD, Stack
from vllm_npu_spec.devices.interface import Device


class Cache:
    """The pages are in lanes: tensors that serve one layer of each group.

    Per-row state is allocated at once, so that the memory profile counts it beside the weights.
    """

    def __init__(
        self,
        device: Device,
        layers: Mapping[str, Stateful],
        groupings: list[Grouping],
        table_shape: tuple[int, int],
        block_size: int,
        keeps_snapshots: bool = False,
    ) -> None:
        self.device, self.layers, self.groupings = device, layers, groupings
        self.block_size, self._num_rows = block_size, table_shape[0]
        self._keeps_snapshots = keeps_snapshots
        self._pages = {name: layer.pages for name, layer in layers.items() if layer.pages}
        self._lane_counts = lanes_of(groupings, self._pages)
        self.allocate_rows()
        self.lanes: list[Tensor] = []  # each [blocks, block size, heads, width], once allocated
        self.stacks: list[Stack] = []  # the same memory
        self.tables = BlockTables(device, [g.window for g in groupings], table_shape, block_size)
        for grouping, group in zip(groupings, self.tables.groups, strict=True):
            for name in grouping.layers:
                layers[name].group = group

    def allocate_rows(self) -> None:
        device, layers = self.device, self.layers.values()
        self.snapshots: Snapshots | None = None
        try:
            for layer in layers:
                layer.state = {
                    name: device.zeros((self._num_rows, *kept.shape), kept.dtype)
                    for name, kept in layer.per_row.items()
                }
            if self._keeps_snapshots:
                self.snapshots = Snapshots(device, layers, self.nbytes(1))
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"The recurrent state of {self._num_rows - 1} requests does not fit beside the "
                "weights. Lower --max-num-seqs, or raise --tensor-parallel-size."
            ) from error

    def release_rows(self) -> None:
        self.snapshots = None
        for layer in self.layers.values():
            layer.state = {}

    def nbytes(self, num_blocks: int, spare: int = 0) -> int:
        return sum(self._pool_bytes(num_blocks, spare).values())

    def _pool_bytes(self, num_blocks: int, spare: int) -> Counter[torch.dtype]:
        used: Counter[torch.dtype] = Counter()
        widest: Counter[torch.dtype] = Counter()
        for kind, count in self._lane_counts.items():
            used[kind.dtype] += count * num_blocks * self.block_size * kind.nbytes
            widest |= Counter({kind.dtype: spare * self.block_size * kind.nbytes})
        return used + widest

    def most_blocks(self, max_len: int, in_flight: int) -> int:
        """Of one request, with `in_flight` tokens that are scheduled but not yet read."""
        held = (min(max_len, (g.window or max_len) + in_flight) for g in self.groupings)
        snapshots = 2 * self.snapshots.num_blocks if self.snapshots else 0
        return snapshots + sum(tokens // self.block_size + 2 for tokens in held)

    def allocate(self, num_blocks: int, spare: int, alignment: int = 1) -> None:
        """Zeros, since attention may read past a request's keys and must find them finite.

        No id names a spare block, so those of one lane can overlap the next lane. The first lane of
        each dtype has an address that is a multiple of `alignment`.
        """
        rest = {}
        for dtype, size in self._pool_bytes(num_blocks, spare).items():
            pool = self.device.zeros(((size + alignment - 1) // dtype.itemsize,), dtype)
            skipped = -pool.data_ptr() % alignment if alignment > 1 else 0
            rest[dtype] = pool[skipped // dtype.itemsize :]
        lanes: dict[PagedTensor, list[Tensor]] = defaultdict(list)
        self.stacks = []
        for kind, count in self._lane_counts.items():
            page = torch.Size((self.block_size, kind.heads, kind.width))
            memory, size = rest[kind.dtype], num_blocks * page.numel()
            for first in range(0, count * size, size):
                lanes[kind].append(memory[first:][: size + spare * page.numel()].view(-1, *page))
            words = memory[: count * size].view(WORD).view(count * num_blocks, -1)
            self.stacks.append(Stack(self.device, words, count))
            rest[kind.dtype] = memory[count * size :]
        self.lanes = [lane for alike in lanes.values() for lane in alike]
        for grouping in self.groupings:
            free = {kind: iter(alike) for kind, alike in lanes.items()}
            for name in grouping.layers:
                self.layers[name].state |= {
                    t.name: next(free[t]) for t in self._pages[name].tensors
                }

    def release(self) -> None:
        self.lanes, self.stacks = [], []
        for name, pages in self._pages.items():
            for tensor in pages.tensors:
                self.layers[name].state.pop(tensor.name, None)

    def named_pages(self, grouping: Grouping) -> dict[str, Tensor]:
        return {
            f"{name}.{tensor.name}": self.layers[name].state[tensor.name]
            for name in grouping.layers
            for tensor in self._pages[name].tensors
        }

    def zero_blocks(self, blocks: list[int]) -> None:
        """A snapshot that a block held before may read as NaN."""
        for stack in self.stacks:
            stack.zero(blocks)

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        source, target = self.device.upload(np.array(pairs).T.copy())
        for lane in self.lanes:
            lane.index_copy_(0, target, lane[source])
