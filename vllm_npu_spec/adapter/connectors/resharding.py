"""A transfer between servers of unequal tensor-parallel size.

A page is [tokens, heads, width], so no run of its bytes is one head's. Several of the prefiller's
ranks therefore write their whole pages one after another into the decoder's, which then sorts them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_npu_spec.adapter.connectors.marks import Prompt
from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.cache.stack import SCRATCH_BYTES

Copies = tuple[np.ndarray, np.ndarray, np.ndarray]  # from, to, and how many bytes


def place_of_page(rank: int, ranks: int, page: int, their_page: int) -> tuple[bool, int]:
    """If this of `ranks` senders sends its page, and to which byte. Some may hold the same head."""
    alike = ranks // (their_page // page)
    place, copy = divmod(rank % ranks, alike)
    return copy == 0, place * page


def sort_heads(cache: Cache, prompt: Prompt, senders: int) -> None:
    for number, grouping in enumerate(cache.groupings):
        index = cache.device.upload(np.array([b.id for b in prompt.blocks if b.group == number]))
        for pages in cache.named_pages(grouping).values():
            if (parts := min(senders, pages.shape[2])) == 1:
                continue
            for some in index.split(max(1, SCRATCH_BYTES // pages[0].nbytes)):
                arrived = pages.index_select(0, some).view(len(some), parts, cache.block_size, -1)
                pages.index_copy_(0, some, arrived.transpose(1, 2).reshape(-1, *pages.shape[1:]))


class Stream:
    """The bytes of a snapshot, which run through its blocks in one lane after another."""

    def __init__(self, lanes: Sequence[Any], blocks: list[int]) -> None:
        self._pages = np.concatenate([x.base_addr + np.array(blocks) * x.block_len for x in lanes])
        sizes = np.repeat([lane.block_len for lane in lanes], len(blocks))
        self.starts = sizes.cumsum() - sizes

    def addresses(self, places: np.ndarray) -> np.ndarray:
        page = self.starts.searchsorted(places, "right") - 1
        return self._pages[page] + places - self.starts[page]


def copy_between(source: Stream, start: int, target: Stream, to: int, size: int) -> Copies:
    cuts = np.unique(np.r_[source.starts - start, target.starts - to, size].clip(0, size))
    return source.addresses(start + cuts[:-1]), target.addresses(to + cuts[:-1]), np.diff(cuts)
