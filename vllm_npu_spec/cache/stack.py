"""Lanes of one kind lie end to end in memory, so one launch reaches a block's page in each."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.interface import Device

WORD = torch.int32  # Pages move as integers, which no kernel would round or make finite.
SCRATCH_BYTES = 32 << 20  # for work between steps, which the memory profile does not count


@dataclass(frozen=True)
class Stack:
    device: Device
    pages: Tensor  # [lanes * blocks, words]
    lanes: int

    def index(self, blocks: list[int]) -> Tensor:
        """Of the blocks' pages, lane by lane."""
        firsts = np.arange(self.lanes) * (len(self.pages) // self.lanes)
        return self.device.upload(np.add.outer(firsts, blocks).ravel())

    def zero(self, blocks: list[int]) -> None:
        """On Ascend, `index_fill_` would copy the whole tensor."""
        for index in self.index(blocks).split(max(1, SCRATCH_BYTES // self.pages[0].nbytes)):
            self.pages.index_copy_(0, index, self.pages.new_zeros(len(index), self.pages.shape[1]))
