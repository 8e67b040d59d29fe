"""Where the end of a request's text came before in that text. B counts segments, and R rows.

A graph cannot search as far as each text goes and no further. So each row has hash tables from
n-grams to where they last ended, and a step reads a few entries, however long the text is. An entry
is only a hint, which is compared with the row's own tokens. So a table is never cleared.
"""

import random
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from vllm_npu_spec.ops import flat
from vllm_npu_spec.state.rows import Request, Rows

DEPTH = 16  # the tokens of a match that are compared, unless an n-gram is longer
FEWEST_BUCKETS, MOST_BUCKETS = 1 << 12, 1 << 16  # of a table, which else has one for each token


class Match(NamedTuple):
    length: Tensor  # [B] int64; 0 if there is none
    positions: Tensor  # [B, k] int64: of the tokens that followed it
    tokens: Tensor  # [B, k] int32


class Matches:
    def __init__(self, rows: Rows, sizes: tuple[int, ...]) -> None:
        """`sizes` are those of the n-grams, rising. A match is at least as long as the first."""
        self.rows, self.sizes, device = rows, sizes, rows.device
        count, length = rows.tokens.shape
        self.buckets = min(max(1 << (length - 1).bit_length(), FEWEST_BUCKETS), MOST_BUCKETS)
        self._ends = device.zeros((count, len(sizes) * self.buckets), torch.int32)
        # [R]: how far back the last match was. A copy is followed even if its n-grams come again.
        self._distance = device.zeros((count,), torch.int64)

        # A hash is a weighted sum of tokens. [tables, the longest n], with the latest token last.
        rng, longest = random.Random(0), sizes[-1]
        self._factors = np.array(
            [[0] * (longest - n) + [rng.getrandbits(24) | 1 for _ in range(n)] for n in sizes]
        )
        self._firsts = np.arange(len(sizes)) * self.buckets
        # A step hashes the n-grams that end at each of a text's last k + 2 tokens.
        self._depth, most = max(DEPTH, longest), rows.max_drafts + 2
        width = max(self._depth, longest + most - 1)
        bands = np.zeros((len(sizes), most, width), np.int64)
        for back in range(most):
            bands[:, back, back : back + longest] = self._factors[:, ::-1]
        self._bands, self._back = device.upload(bands), device.upload(np.arange(width))
        self._table_starts = device.upload(self._firsts[:, None].copy())
        # For the last match, and then for each table: the least length, and who wins a tie.
        self._least = device.upload(np.array([sizes[0], *sizes]))
        self._ties = device.upload(np.array([0.75, *np.arange(len(sizes)) / 16], np.float32))

    def places(self, text: np.ndarray) -> np.ndarray:
        """[tokens, tables]: the entry of the n-gram that ends at each token."""
        longest = self.sizes[-1]
        grams = sliding_window_view(np.pad(text, (longest - 1, 0), "edge"), longest)
        return (grams @ self._factors.T & self.buckets - 1) + self._firsts

    def admit(self, request: Request) -> None:
        """The host enters the prompt, as no step sees the part of it that was cached."""
        places = self.places(request.prefill).ravel()
        # Writes to one entry must agree: a device keeps any of them, and ranks must draft alike.
        latest = np.empty(self._ends.shape[1], np.int64)
        latest[places] = np.arange(len(request.prefill)).repeat(len(self.sizes))
        places, ends = self.rows.device.upload(np.stack([places, latest[places]]))
        self._ends[request.row].index_copy_(0, places, ends.int())
        self._distance[request.row].zero_()

    def find(self, rows: Tensor, last: Tensor, gained: int, k: int) -> Match:
        """The longest match of the texts that end at `last` [B], and the `k` tokens after it.

        A text has grown by at most `gained` tokens since the last call.
        """
        tokens, distance = self.rows.tokens, self._distance.index_select(0, rows)
        row, last = rows[:, None], last[:, None]
        recent = (last - self._back).clamp(min=0)  # positions, from the last one backwards
        tail = flat.read(tokens, row, recent)
        hashes = (tail[:, None, None] * self._bands[:, : gained + 1]).sum(-1)
        places = (hashes & self.buckets - 1) + self._table_starts  # [B, tables, 1 + gained]

        known = places[..., 1:]
        shared = known[..., None] == known[..., None, :]
        latest = (shared * recent[:, None, None, 1 : gained + 1]).amax(-1)
        flat.write(self._ends, row[..., None], known, latest)
        if not k:
            return Match(torch.zeros_like(rows), recent[:, :0], tail[:, :0])

        ends = torch.cat([last - distance[:, None], flat.read(self._ends, row, places[..., 0])], 1)
        before = ends[..., None] - self._back[: self._depth]
        same = (
            flat.read(tokens, row[..., None], before.clamp(min=0)) == tail[:, None, : self._depth]
        )
        lengths = ((~same | (before < 0)).float().cumsum(-1) == 0).sum(-1)
        lengths = lengths * ((lengths >= self._least) & (ends < last))
        best = (lengths + self._ties).argmax(1, keepdim=True)
        length, end = lengths.gather(1, best), ends.gather(1, best)
        distance = (last - end) * (length > 0)
        self._distance.index_copy_(0, rows, distance[:, 0])

        # A match near the end runs out of text; carry on with the period that it shows.
        period = distance.clamp(min=1)
        positions = last + 1 - period + self._back[:k] % period
        return Match(length[:, 0], positions, flat.read(tokens, row, positions))
