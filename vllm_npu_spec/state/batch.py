"""The static inputs of one step. B counts slots, and N the positions that are sampled."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops.span import Bounds, Layout

NO_STOP = 1 << 40


class Slot(NamedTuple):
    """A request's place in a batch. A chunk of a prompt that rides in a graph takes several."""

    row: int
    owner: int  # the row that takes the result: padding in all but a request's last slot
    start_bound: int = 0  # the host's bound on the position of the first token
    scheduled: int = 0  # the most drafts that the scheduler lets it accept
    skip: int = 0  # the tokens of this request that are in the slots before
    lead: int = 0  # its tokens of the prompt that come before the first one that is sampled
    stop: int = NO_STOP  # where the request's next slot begins: a drafter stores nothing from there


@dataclass(frozen=True)
class Batch:
    """Slots of k + 1 tokens each, then eager prefill chunks from short to long.

    Frozen, because a graph holds these tensors' addresses: `fill` is the only way to change them.
    """

    k: int  # drafts that the step verifies, and drafts that it makes
    num_decodes: int  # the slots of k + 1 tokens
    layout: Layout  # the target's tokens
    extended: Layout  # one more token a slot, for a draft model's first pass
    single: Layout  # one token a slot, for later draft passes
    sampled: Layout  # k + 1 draws for a slot of that size, and one for an eager chunk
    sampled_range: Tensor  # [2, N]: each draw's place in `layout` with no lead, and its slot's last
    inputs: Tensor  # [7, B] int64: the fields of `Slot`, with each one's end in place of its start
    host_inputs: np.ndarray
    slack: int

    @classmethod
    def build(
        cls,
        device: Device,
        k: int,
        num_decodes: int,
        chunks: list[int],
        slack: int,
        dp_size: tuple[int, int] = (0, 0),
    ) -> "Batch":
        """`dp_size` is the most tokens and the most requests among data-parallel ranks."""
        lens, draws = ([k + 1] * num_decodes + rest for rest in (chunks, [1] * len(chunks)))
        dp_tokens, dp_requests = dp_size
        layout = Layout.of(lens, device.upload, dp_tokens)
        ends = np.cumsum(lens)
        places = np.r_[np.arange(num_decodes * (k + 1)), (ends - lens)[num_decodes:]]
        host_inputs = np.zeros((len(Slot._fields), len(lens)), np.int64)
        return cls(
            k=k,
            num_decodes=num_decodes,
            layout=layout,
            extended=Layout.of([n + 1 for n in lens], device.upload, dp_tokens + dp_requests),
            single=Layout.of([1] * len(lens), device.upload, dp_requests),
            sampled=Layout.of(draws, device.upload) if chunks else layout,
            sampled_range=device.upload(np.stack([places, np.repeat(ends - 1, draws)])),
            inputs=device.upload(host_inputs),
            host_inputs=host_inputs,
            slack=slack if num_decodes else 0,
        )

    def fill(self, device: Device, slots: list[Slot], padding_row: int) -> None:
        """Take the slots, and pad. One copy."""
        columns = self.host_inputs.T
        columns[len(slots) :] = Slot(padding_row, padding_row)
        if slots:
            columns[: len(slots)] = slots
        self.host_inputs[2] += self.layout.host_lens
        device.copy_in(self.inputs, self.host_inputs)

    @property
    def size(self) -> int:
        return len(self.layout.host_lens)

    @property
    def rows(self) -> Tensor:
        return self.inputs[0]

    def field(self, name: str) -> Tensor:
        """[B]: that field of each `Slot`."""
        return self.inputs[Slot._fields.index(name)]

    @property
    def ends(self) -> Bounds:
        """Each slot's KV length in the target's pass."""
        return Bounds(self.host_inputs[2], self.inputs[2], self.slack)

    def sampled_places(self) -> Tensor:
        """[N]: the token that each draw follows. After a prompt, only the first draw counts."""
        first, last = self.sampled_range
        return torch.minimum(first + self.field("lead")[self.sampled.owner], last)
