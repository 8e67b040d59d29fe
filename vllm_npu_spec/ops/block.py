"""Attention for a block drafter: each query sees its request's context and its whole block.

All blocks of a pass have one length, and are in the cache already, after their contexts.
T counts tokens and H heads.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from vllm_npu_spec.ops.paged import Attended, PagedAttention
from vllm_npu_spec.ops.span import KVCache, Layout, Span


class BlockKernels(Protocol):
    """The kernels that a block's attention is made of; `Kernels` has their contracts."""

    def plan_attention(self, span: Span, latent: bool = False) -> PagedAttention: ...

    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
    ) -> Attended: ...

    def merge_attention(self, a: Attended, b: Attended) -> Attended: ...


class BlockAttention(ABC):
    """Made once for a pass, and called by each layer."""

    @abstractmethod
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KVCache, scale: float
    ) -> Tensor:
        """[T, H, width]. `key` and `value` are the blocks' own."""


class UnmaskedBlock(BlockAttention):
    """One call without a mask, for a kernel that reads exact lengths on the device."""

    def __init__(self, kernels: BlockKernels, span: Span) -> None:
        self._paged = kernels.plan_attention(replace(span, causal=False))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KVCache, scale: float
    ) -> Tensor:
        return self._paged(query, cache, scale)[0]


class SplitBlock(BlockAttention):
    """Two causal calls, merged by log-sum-exp, for a kernel that needs its causal mask.

    The keys before a query are in the cache, where a window or slack rows can apply. Its own key
    and those after it are all in the block, whose length is fixed: reversed, they are causal too.
    """

    def __init__(self, kernels: BlockKernels, span: Span, window: int | None) -> None:
        before = replace(
            span, seq_lens=span.seq_lens - 1, seq_len_bounds=span.seq_len_bounds.plus(-1)
        )
        self._kernels, self._layout = kernels, span.layout
        self._paged = kernels.plan_attention(before)
        # On Ascend, `flip` of bfloat16 would leave the AI Cores.
        self._reversed = torch.arange(
            span.layout.num_tokens - 1, -1, -1, device=span.seq_lens.device
        )
        self._window = None if window is None else window - 1  # less the query's own key

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KVCache, scale: float
    ) -> Tensor:
        before, before_lse = self._paged(query, cache, scale, window=self._window, with_lse=True)
        assert before_lse is not None
        flip = partial(torch.index_select, dim=0, index=self._reversed)
        after, after_lse = self._kernels.causal_attention(
            flip(query), flip(key), flip(value), self._layout, scale
        )
        after, after_lse = flip(after), flip(after_lse)
        return self._kernels.merge_attention((before, before_lse), (after, after_lse))[0]
