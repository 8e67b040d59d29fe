"""A row's state after some token of its prompt, kept in blocks of the cache.

The rows stay the working state, so no graph knows of snapshots. A snapshot is plain bytes, laid
across the pages of as many blocks as it needs. It goes head by head, so the ranks' snapshots end to
end are the same bytes for any number of ranks.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from vllm_npu_spec.cache.declarations import Stateful
from vllm_npu_spec.cache.stack import WORD, Stack
from vllm_npu_spec.devices.interface import Device


class Snapshots:
    def __init__(self, device: Device, layers: Iterable[Stateful], block_bytes: int) -> None:
        parts = [part for layer in layers for part in layer.snapshot_parts()]
        heads = parts[0].shape[1]
        sizes = [-(-part[0, 0].nbytes // WORD.itemsize) for part in parts]
        self.form = ",".join(dict.fromkeys(str(x.dtype).removeprefix("torch.") for x in parts))
        self.nbytes = heads * sum(sizes) * WORD.itemsize
        self.num_blocks = -(-self.nbytes // block_bytes)
        self._words = device.zeros((self.num_blocks * block_bytes // WORD.itemsize,), WORD)
        places = self._words[: heads * sum(sizes)].view(heads, -1).split(sizes, 1)
        # Each tensor of all rows, and the place in `_words` of one row's.
        self._parts = [
            (part, words.view(part.dtype)[:, : part[0, 0].numel()].unflatten(1, part.shape[2:]))
            for part, words in zip(parts, places, strict=True)
        ]

    def save(self, row: int, blocks: list[int], stacks: list[Stack]) -> None:
        for part, place in self._parts:
            place.copy_(part[row])
        for stack, pages in self._by_stack(stacks):
            stack.pages.index_copy_(0, stack.index(blocks), pages)

    def restore(self, row: int, blocks: list[int], stacks: list[Stack]) -> None:
        """Into a cleared row."""
        for stack, pages in self._by_stack(stacks):
            torch.index_select(stack.pages, 0, stack.index(blocks), out=pages)
        for part, place in self._parts:
            part[row].copy_(place)

    def _by_stack(self, stacks: list[Stack]) -> Iterator[tuple[Stack, Tensor]]:
        sizes = [self.num_blocks * stack.lanes * stack.pages.shape[1] for stack in stacks]
        for stack, words in zip(stacks, self._words.split(sizes), strict=True):
            yield stack, words.view(-1, stack.pages.shape[1])
