"""A block's mark: a small page that crosses with it, and says which text its keys belong to.

It holds a digest of all that came before the block and of its pictures, its cache group, and its
own token ids.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig

from vllm_npu_spec.devices.interface import Device

DIGEST = 4  # int32 values
UNUSED = -1  # where a mark reaches past its prompt; a cleared mark is all of these


class Block(NamedTuple):
    id: int
    group: int
    number: int  # how many blocks of its text come before it


class Prompt(NamedTuple):
    """Some blocks, and the text that they should hold."""

    tokens: list[int]
    salt: tuple[str | None, str | None]  # the request's, and the name of its adapter
    pictures: list[tuple[int, str]]  # the position and the hash of each
    blocks: list[Block]
    snapshot: list[int]  # the blocks of a recurrent state, from before the last token

    @property
    def ids(self) -> list[int]:
        return [block.id for block in self.blocks] + self.snapshot


class Marks:
    snapshot_parts: int | None = None  # Only a snapshot's first so many blocks have a mark.

    def __init__(self, config: VllmConfig, device: Device, num_blocks: int, shard: int) -> None:
        """`shard` tells apart the ranks that hold different parts of a block."""
        self._device, self._shard = device, shard
        block_size = config.cache_config.block_size
        self._block_tokens = block_size * config.parallel_config.decode_context_parallel_size
        # An Eagle head's key at a position also depends on the next token.
        self._length = self._block_tokens + config.num_hash_lookahead_tokens
        shape = (num_blocks, block_size, 1, -(-(DIGEST + 1 + self._length) // block_size))
        size, alignment = int(np.prod(shape)), device.transfer_alignment
        pool = device.zeros((size + alignment // 4,), torch.int32)
        start = -pool.data_ptr() % alignment // 4
        self.pages = pool[start : start + size].view(shape)  # shaped as the cache's are
        self._rows = self.pages.view(num_blocks, -1)

    def write(self, prompt: Prompt) -> None:
        self._store(prompt.ids, self._marks_of(prompt))

    def clear(self, blocks: list[int]) -> None:
        self._store(blocks, np.full((len(blocks), self._rows.shape[1]), UNUSED, np.int32))

    def compare(self, prompt: Prompt) -> Callable[[], bool]:
        """Queue a read of the marks. The result waits for it, and says if they are the prompt's."""
        index = self._device.upload(np.array(prompt.ids))
        wait = self._device.copy_out([self._rows.index_select(0, index)])
        expected = self._marks_of(prompt)
        # A longer prompt may have marked the last block since, which changes none of our keys.
        needed = expected != UNUSED
        return lambda: np.array_equal(wait()[0][needed], expected[needed])

    def _store(self, blocks: list[int], marks: np.ndarray) -> None:
        upload = self._device.upload
        self._rows.index_copy_(0, upload(np.array(blocks)), upload(marks))

    def _marks_of(self, prompt: Prompt) -> np.ndarray:
        """[blocks, width], in int32."""
        tokens, size = np.array(prompt.tokens, np.int32), self._block_tokens
        before = hashlib.blake2b(repr((prompt.salt, self._shard)).encode(), digest_size=4 * DIGEST)
        digests = []
        for first in range(0, len(tokens), size):
            seen = [each for each in prompt.pictures if first <= each[0] < first + size]
            before.update(repr(seen).encode())
            digests.append(np.frombuffer(before.digest(), np.int32))
            before.update(tokens[first : first + size].tobytes())
        marks = np.full((len(prompt.ids), self._rows.shape[1]), UNUSED, np.int32)
        for mark, (_, group, number) in zip(marks, prompt.blocks, strict=False):
            content = np.r_[digests[number], group, tokens[number * size :][: self._length]]
            mark[: len(content)] = content
        # A state is of the whole text.
        for part, mark in enumerate(marks[len(prompt.blocks) :][: self.snapshot_parts]):
            mark[: DIGEST + 1] = np.r_[np.frombuffer(before.digest(), np.int32), -2 - part]
        return marks
