"""Where the end of a request's text came before in that text.

A graph cannot search as far as each text goes and no further. So each row has hash tables from
n-grams to where they last ended, and a step reads a few entries, however long the text is. An entry
is only a hint, which is compared with the row's own tokens. So a table is never cleared.
"""

import random

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from vllm_npu_spec.ops.lookup import Match, Search
from vllm_npu_spec.state.rows import Request, Rows

DEPTH = 16  # the tokens of a match that are compared, unless an n-gram is longer
FEWEST_BUCKETS, MOST_BUCKETS = 1 << 12, 1 << 16  # of a table, which else has one for each token


class Matches:
    def __init__(self, rows: Rows, sizes: tuple[int, ...]) -> None:
        """`sizes` are those of the n-grams, rising. A match is at least as long as the first."""
        self.rows, self.sizes, device = rows, sizes, rows.device
        count, length = rows.tokens.shape
        self.buckets = min(max(1 << (length - 1).bit_length(), FEWEST_BUCKETS), MOST_BUCKETS)

        # A hash is a weighted sum of tokens. [tables, the longest n], with the latest token last.
        rng, longest = random.Random(0), sizes[-1]
        self._factors = np.array(
            [[0] * (longest - n) + [rng.getrandbits(24) | 1 for _ in range(n)] for n in sizes]
        )
        self._firsts = np.arange(len(sizes)) * self.buckets
        # A step hashes the n-grams that end at each of a text's last k + 2 tokens.
        depth, most = max(DEPTH, longest), rows.max_drafts + 2
        width = max(depth, longest + most - 1)
        bands = np.zeros((len(sizes), most, width), np.int64)
        for back in range(most):
            bands[:, back, back : back + longest] = self._factors[:, ::-1]
        self.search = Search(
            ends=device.zeros((count, len(sizes) * self.buckets), torch.int32),
            distance=device.zeros((count,), torch.int64),
            tokens=rows.tokens,
            bands=device.upload(bands),
            back=device.upload(np.arange(width)),
            table_starts=device.upload(self._firsts[:, None].copy()),
            least=device.upload(np.array([sizes[0], *sizes])),
            ties=device.upload(np.array([0.75, *np.arange(len(sizes)) / 16], np.float32)),
            buckets=self.buckets,
            depth=depth,
        )

    def places(self, text: np.ndarray) -> np.ndarray:
        """[tokens, tables]: the entry of the n-gram that ends at each token."""
        longest = self.sizes[-1]
        grams = sliding_window_view(np.pad(text, (longest - 1, 0), "edge"), longest)
        return (grams @ self._factors.T & self.buckets - 1) + self._firsts

    def admit(self, request: Request) -> None:
        """The host enters the prompt, as no step sees the part of it that was cached."""
        places = self.places(request.prefill).ravel()
        latest = np.empty(self.search.ends.shape[1], np.int64)  # Writes to an entry must agree.
        latest[places] = np.arange(len(request.prefill)).repeat(len(self.sizes))
        places, ends = self.rows.device.upload(np.stack([places, latest[places]]))
        self.search.ends[request.row].index_copy_(0, places, ends.int())
        self.search.distance[request.row].zero_()

    def find(self, rows: Tensor, last: Tensor, gained: int, k: int) -> Match:
        """The longest match of the texts that end at `last` [B], and the `k` tokens after it.

        A text has grown by at most `gained` tokens since the last call.
        """
        match = self.rows.device.kernels.lookup.find(self.search, rows, last, gained, k)
        if self.rows.is_placeholder is None or not k:
            return match
        runs_into_picture = self.rows.is_placeholder[match.tokens].any(1)
        return match._replace(length=match.length * ~runs_into_picture)
