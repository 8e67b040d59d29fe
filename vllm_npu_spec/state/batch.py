"""The static inputs of one step. B counts requests, and N the positions that are sampled."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.devices.span import Bounds, Layout


@dataclass(frozen=True)
class Batch:
    """Decodes of k + 1 tokens each, then prefill chunks from short to long.

    Frozen, because a graph holds these tensors' addresses: `fill` is the only way to change them.
    """

    k: int  # drafts that the step verifies, and drafts that it makes
    num_decodes: int
    layout: Layout  # the target's tokens
    extended: Layout  # one more token a request, for a draft model's first pass
    single: Layout  # one token a request, for later draft passes
    sampled: Layout  # all tokens of a decode, and the last of a prefill chunk
    sampled_tokens: Tensor | None  # [N]: their places in `layout`; None when they are all of it
    inputs: Tensor  # [3, B] int64: `rows`, `scheduled` and `ends`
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
        lens = [k + 1] * num_decodes + chunks
        dp_tokens, dp_requests = dp_size
        layout = sampled = Layout.of(lens, device.upload, dp_tokens)
        sampled_tokens = None
        if chunks:
            sampled = Layout.of(lens[:num_decodes] + [1] * len(chunks), device.upload)
            chunk_ends = np.cumsum(lens)[num_decodes:] - 1
            sampled_tokens = device.upload(np.r_[np.arange(num_decodes * (k + 1)), chunk_ends])
        host_inputs = np.zeros((3, len(lens)), np.int64)
        return cls(
            k=k,
            num_decodes=num_decodes,
            layout=layout,
            extended=Layout.of([n + 1 for n in lens], device.upload, dp_tokens + dp_requests),
            single=Layout.of([1] * len(lens), device.upload, dp_requests),
            sampled=sampled,
            sampled_tokens=sampled_tokens,
            inputs=device.upload(host_inputs),
            host_inputs=host_inputs,
            slack=slack if num_decodes else 0,
        )

    def fill(self, device: Device, entries: list[tuple[int, int, int]], padding_row: int) -> None:
        """Take (row, scheduled drafts, computed bound) of each request, and pad. One copy."""
        columns = self.host_inputs.T
        columns[len(entries) :] = padding_row, 0, 0
        if entries:
            columns[: len(entries)] = entries
        self.host_inputs[2] += self.layout.host_lens
        device.copy_in(self.inputs, self.host_inputs)

    @property
    def size(self) -> int:
        return len(self.layout.host_lens)

    @property
    def rows(self) -> Tensor:
        return self.inputs[0]

    @property
    def scheduled(self) -> Tensor:
        """[B]: the most drafts that the scheduler lets each request accept."""
        return self.inputs[1]

    @property
    def ends(self) -> Bounds:
        """Each request's KV length in the target's pass."""
        return Bounds(self.host_inputs[2], self.inputs[2], self.slack)

    def at_sampled(self, per_token: Tensor) -> Tensor:
        return per_token if self.sampled_tokens is None else per_token[self.sampled_tokens]
