"""What an attention kernel is told about a pass. T counts tokens and B requests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vllm_npu_spec.ops.graph_params import GraphParams


class KVCache(NamedTuple):
    """One layer's pages, each [blocks, block size, KV heads, width].

    An MLA layer has one head, with the latent in `key` and the rotary part in `value`.
    """

    key: Tensor
    value: Tensor

    @property
    def is_latent(self) -> bool:
        """Then attention returns a mix of the `key`s, not of the `value`s."""
        return self.key.shape[-1] > self.value.shape[-1]


@dataclass(frozen=True)
class Layout:
    """How the tokens of a pass divide among its requests."""

    host_lens: tuple[int, ...]
    query_start_loc: Tensor  # [B + 1] int32: each request's first token, then T
    lens: Tensor  # [B] int64
    segment: Tensor  # [T] int64: the token's request
    offset: Tensor  # [T] int64: the token's place within its request
    dp_tokens: int = 0  # the most that any data-parallel rank has in this pass, if they differ

    @classmethod
    def of(
        cls, lens: list[int], upload: Callable[[np.ndarray], Tensor], dp_tokens: int = 0
    ) -> "Layout":
        query_start_loc = np.cumsum([0, *lens])
        segment = np.repeat(np.arange(len(lens)), lens)
        offset = np.arange(query_start_loc[-1]) - query_start_loc[segment]
        per_request = upload(query_start_loc.astype(np.int32)), upload(np.array(lens))
        return cls(tuple(lens), *per_request, upload(segment), upload(offset), dp_tokens)

    @property
    def num_tokens(self) -> int:
        return self.segment.shape[0]

    @cached_property
    def host_starts(self) -> list[int]:
        return [0, *accumulate(self.host_lens)]

    def head(self, n: int) -> "Layout":
        """The first `n` requests."""
        tokens = sum(self.host_lens[:n])
        per_request = self.host_lens[:n], self.query_start_loc[: n + 1], self.lens[:n]
        return Layout(*per_request, self.segment[:tokens], self.offset[:tokens])


@dataclass(frozen=True)
class Bounds:
    """What the host knows of lengths that only the device has: bound - slack <= exact <= bound.

    Both arrays hold the same numbers and are refilled in place for each step. `host` and `device`
    apply `rule` when called, so a captured graph can ask for new values at each replay.
    """

    host_base: np.ndarray  # [B] int64
    device_base: Tensor  # [B] int64
    slack: int
    rule: Callable[[Any], Any] = lambda lengths: lengths

    def host(self) -> np.ndarray:
        return self.rule(self.host_base)

    def device(self) -> Tensor:
        return self.rule(self.device_base)

    def map(self, rule: Callable[[Any], Any]) -> "Bounds":
        """`rule` must work on an array and on a tensor alike."""
        return replace(self, rule=lambda x: rule(self.rule(x)))

    def plus(self, tokens: int, more_slack: int = 0) -> "Bounds":
        return replace(self.map(lambda x: x + tokens), slack=self.slack + more_slack)


@dataclass(frozen=True)
class Span:
    """The requests of one paged attention call."""

    layout: Layout
    block_table: Tensor  # [B, blocks] int32; block 0 wherever none is allocated
    seq_lens: Tensor  # [B] int32, exact
    seq_len_bounds: Bounds
    graph_params: GraphParams | None  # set while a graph is being captured
    causal: bool = True  # a request's last query sees all `seq_lens` keys; else every query does

    def head(self, n: int) -> "Span":
        """The first `n` requests."""
        return replace(
            self,
            layout=self.layout.head(n),
            block_table=self.block_table[:n],
            seq_lens=self.seq_lens[:n],
            seq_len_bounds=self.seq_len_bounds.map(lambda lengths: lengths[:n]),
        )
