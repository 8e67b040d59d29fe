"""How the long MLA prefills of a pass read their cached tokens. Planned once, for all layers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops import flat
from vllm_npu_spec.ops.span import Layout

Piece = tuple[int, int, int]  # a prefill, and the first and the end of some of its cached positions


@dataclass(frozen=True)
class Round:
    """One attention call over the cached tokens of several prefills."""

    queries: slice | Tensor  # among the tokens of all prefills
    query_lens: tuple[int, ...]
    seq_lens: tuple[int, ...]
    slot_mapping: Tensor  # to read on this rank
    order: Tensor | None  # under context parallelism: the keys, among what all ranks have read
    owners: np.ndarray  # for each key, one of the pass's tokens that has the same request


class Prefills:
    def __init__(self, meta: Metadata, block_size: int, chunk: int) -> None:
        """A round has at most `chunk` keys."""
        self._upload, self._ranks, self._block_size = (
            get_device().upload,
            meta.shard.size,
            block_size,
        )
        self._table = meta.span.block_table[meta.num_paged :]
        lens = meta.span.layout.host_lens[meta.num_paged :]
        self._firsts = meta.span.layout.host_starts[meta.num_paged :]
        self.layout = Layout.of(list(lens), self._upload)
        # The host's bound is exact during a prefill.
        histories = meta.span.seq_len_bounds.host()[meta.num_paged :] - lens
        self.rounds = [self._round(pieces) for pieces in _pack(histories.tolist(), chunk)]

    def _round(self, pieces: list[Piece]) -> Round:
        ranks, starts, upload = self._ranks, self.layout.host_starts, self._upload
        tokens = np.concatenate([np.arange(starts[i], starts[i + 1]) for i, _, _ in pieces])
        unbroken = tokens[-1] - tokens[0] < len(tokens)
        # Position p is entry p // ranks of rank p % ranks. All ranks read the same entries.
        entries = [np.arange(first // ranks, -(-end // ranks)) for _, first, end in pieces]
        sizes = [len(part) for part in entries]
        owners = np.repeat([i for i, _, _ in pieces], sizes)
        pages, offsets = np.divmod(np.concatenate(entries), self._block_size)
        blocks = flat.read(self._table, upload(owners), upload(pages))
        order = []
        for (_, first, end), before in zip(pieces, np.cumsum([0, *sizes[:-1]]), strict=True):
            entry, rank = np.divmod(np.arange(first, end), ranks)
            order.append(rank * sum(sizes) + before + entry - first // ranks)
        return Round(
            queries=slice(int(tokens[0]), int(tokens[-1]) + 1) if unbroken else upload(tokens),
            query_lens=tuple(self.layout.host_lens[i] for i, _, _ in pieces),
            seq_lens=tuple(end - first for _, first, end in pieces),
            slot_mapping=blocks * self._block_size + upload(offsets),
            order=upload(np.concatenate(order)) if ranks > 1 else None,
            owners=np.concatenate([np.full(end - at, self._firsts[i]) for i, at, end in pieces]),
        )


def _pack(histories: list[int], chunk: int) -> Iterator[list[Piece]]:
    """Lay the histories end to end, and cut them every `chunk` tokens."""
    pieces: list[Piece] = []
    room = chunk
    for prefill, length in enumerate(histories):
        first = 0
        while first < length:
            size = min(room, length - first)
            pieces.append((prefill, first, first + size))
            first, room = first + size, room - size
            if not room:
                yield pieces
                pieces, room = [], chunk
    if pieces:
        yield pieces
