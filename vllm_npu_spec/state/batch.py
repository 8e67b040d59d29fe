"""The static inputs of one step. B counts segments, and N the positions that are sampled."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops.span import Bounds, Layout
from vllm_npu_spec.state.media import Media

NO_STOP = 1 << 40


class Segment(NamedTuple):
    """A run of one request's tokens in a batch.

    A decode is one segment: its last token and its drafts. So is an eager chunk of a prompt. A
    chunk that rides in a graph is cut into several, of k + 1 tokens each.
    """

    row: int  # the request's row
    result_row: int  # takes the new token and drafts; padding in all but a request's last segment
    start_bound: int = 0  # the host's upper bound on the position of the first token
    max_accepted: int = 0  # the most drafts that the scheduler lets it accept
    tokens_before: int = 0  # of this request, in its earlier segments of this batch
    first_sampled: int = 0  # the offset of the first token to sample after: in a prompt, its last
    store_until: int = NO_STOP  # the position at which the request's next segment begins


def _input(field: str) -> Any:
    """A property for the tensor [B] of that field of each `Segment`."""
    index = Segment._fields.index(field)
    return property(lambda batch: batch.inputs[index])


@dataclass(frozen=True)
class Batch:
    """Segments of k + 1 tokens each, then eager prefill chunks from short to long.

    Frozen, because a graph holds these tensors' addresses: `fill` is the only way to change them.
    """

    k: int  # drafts that the step verifies, and drafts that it makes
    num_decodes: int  # the segments of k + 1 tokens
    layout: Layout  # the target's tokens
    extended: Layout  # one more token a segment, for a draft model's first pass
    single: Layout  # one token a segment, for later draft passes
    sampled: Layout  # k + 1 draws for a segment of that size, and one for an eager chunk
    # [2, N]: for each draw, the token that it follows if `first_sampled` is 0, and the last token
    # of its segment. Both are indices into `layout`.
    sampled_range: Tensor
    # [7, B] int64: a row for each field of `Segment`. In place of `start_bound` it holds the bound
    # on the segment's end, as attention needs that.
    inputs: Tensor
    host_inputs: np.ndarray
    slack: int
    media: Media | None = None  # only in an eager step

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
        host_inputs = np.zeros((len(Segment._fields), len(lens)), np.int64)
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

    def fill(self, device: Device, segments: list[Segment], padding_row: int) -> None:
        """Take the segments, and pad. One copy."""
        columns = self.host_inputs.T
        columns[len(segments) :] = Segment(padding_row, padding_row)
        if segments:
            columns[: len(segments)] = segments
        self.host_inputs[2] += self.layout.host_lens
        device.copy_in(self.inputs, self.host_inputs)

    @property
    def size(self) -> int:
        return len(self.layout.host_lens)

    idx_mapping = _input("row")
    result_rows = _input("result_row")
    max_accepted = _input("max_accepted")
    tokens_before = _input("tokens_before")
    first_sampled = _input("first_sampled")
    store_until = _input("store_until")

    @property
    def seq_len_bounds(self) -> Bounds:
        """Each segment's KV length in the target's pass."""
        return Bounds(self.host_inputs[2], self.inputs[2], self.slack)

    def logits_indices(self) -> Tensor:
        """[N]: the token that each draw follows. After a prompt, only the first draw counts."""
        first, last = self.sampled_range
        return torch.minimum(first + self.first_sampled[self.sampled.segment], last)
