"""Clear the values that a block's last owner left, where slack rows would read them.

They are masked, but a NaN among them would still spread, as 0 * NaN.
"""

from collections import defaultdict

import numpy as np
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_npu_spec.attention.cache import Cache

UNFILLED = 2  # Of a request's new blocks, a step's own tokens fill all but the last so many.


class StaleValues:
    def __init__(self, cache: Cache, block_tokens: int) -> None:
        """`cache` is allocated. All layers with pages of one size are cleared in one launch."""
        self._device, self._block_tokens = cache.device, block_tokens
        alike: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for name, pages in cache.named_pages().items():
            if name.endswith(".value"):
                page = pages.stride(0)
                alike[page, int(pages.storage_offset()) % page].append(pages)
        # The pool as rows of one page, the row of each layer's block 0, and a page for each layer.
        self._groups: list[tuple[Tensor, np.ndarray, Tensor]] = []
        for (page, _), tensors in alike.items():
            starts = np.array([pages.storage_offset() for pages in tensors])
            firsts = (starts - starts[0]) // page
            pool = tensors[0].as_strided((int(firsts[-1]) + len(tensors[-1]), page), (page, 1))
            self._groups.append((pool, firsts, pool.new_zeros(len(tensors), page)))

    def clear(self, schedule: SchedulerOutput) -> None:
        if not (blocks := self._unfilled_blocks(schedule)):
            return
        for pool, firsts, zeros in self._groups:
            for rows in self._device.upload(np.array(blocks)[:, None] + firsts):
                pool.index_copy_(0, rows, zeros)

    def _unfilled_blocks(self, schedule: SchedulerOutput) -> list[int]:
        additions = [ids[0] for ids in schedule.scheduled_cached_reqs.new_block_ids if ids]
        for new in schedule.scheduled_new_reqs:
            cached = -(-new.num_computed_tokens // self._block_tokens)
            additions.append(new.block_ids[0][cached:])
        return [block for blocks in additions for block in blocks[-UNFILLED:]]
