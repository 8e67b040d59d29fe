"""Made-up requests over a paged cache of random keys, on the host and on the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import GraphParams
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.span import Bounds, KVCache, Layout, Span
from vllm_npu_spec.tools.check.probes.compare import (
    DEVICE,
    REFERENCE,
    compare,
    in_float32,
    on_device,
    randn,
)

BLOCK = DEVICE.block_size
LATENT, ROTARY = 512, 64


@dataclass
class Requests:
    query_lens: list[int]
    seq_lens: list[int]
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 128
    mla: bool = False
    slack: int = 0
    window: int | None = None
    causal: bool = True
    with_lse: bool = False
    shared: bool = False  # all requests read the same blocks

    def __post_init__(self) -> None:
        count, tokens = len(self.seq_lens), sum(self.query_lens)
        width = -(-(max(self.seq_lens) + self.slack) // BLOCK)
        blocks = width if self.shared else count * width
        self.table = (torch.randperm(blocks) + 1).int().view(-1, width).expand(count, -1).clone()
        widths = (LATENT, ROTARY) if self.mla else (self.head_size, self.head_size)
        pages = blocks + 1, BLOCK, 1 if self.mla else self.kv_heads
        self.cache = KVCache(*(randn(*pages, size) for size in widths))
        self.query = randn(tokens, self.heads, widths[0])
        self.rope = randn(tokens, self.heads, ROTARY) if self.mla else None

        self.device_cache, self._inputs = on_device((self.cache, (self.query, self.rope)))
        self._table, self._layout = on_device(self.table), Layout.of(self.query_lens, DEVICE.upload)
        self._lens = DEVICE.zeros((count,), torch.int32)
        bounds = np.zeros(count, np.int64), DEVICE.zeros((count,), torch.int64)
        self._bounds = Bounds(*bounds, self.slack)
        self.set_lengths(self.seq_lens)

    def set_lengths(self, seq_lens: list[int]) -> None:
        """In place, as a step does. The host's bounds are too high by 0, 1, ... `slack`."""
        self.seq_lens = seq_lens
        self._bounds.host_base[:] = seq_lens + np.arange(len(seq_lens)) % (self.slack + 1)
        DEVICE.copy_in(self._bounds.device_base, self._bounds.host_base)
        DEVICE.copy_in(self._lens, np.array(seq_lens, np.int32))

    def on_host(self) -> tuple[PagedAttention, KVCache, Tensor, Any]:
        """The reference's attention, the cache, the query and its rotary part."""
        layout, lens = Layout.of(self.query_lens, torch.from_numpy), torch.tensor(self.seq_lens)
        span = Span(layout, self.table, lens, Bounds(lens.numpy(), lens, 0), None, self.causal)
        cache, query, rope = in_float32((self.cache, self.query, self.rope))
        return REFERENCE.plan_attention(span), cache, query, rope

    def on_device(self, params: GraphParams | None) -> tuple[PagedAttention, KVCache, Tensor, Any]:
        span = Span(self._layout, self._table, self._lens, self._bounds, params, self.causal)
        query, rope = self._inputs
        return DEVICE.kernels.plan_attention(span), self.device_cache, query, rope

    def expected(self) -> list[Tensor]:
        return self._attend(*self.on_host())

    def attend(self, params: GraphParams | None) -> list[Tensor]:
        return self._attend(*self.on_device(params))

    def compare(self) -> float | None:
        return compare(lambda params: self.attend(params.get("target")), self.expected)

    def _attend(
        self, paged: PagedAttention, cache: KVCache, query: Tensor, rope: Any
    ) -> list[Tensor]:
        options: dict[str, Any] = {"window": self.window, "with_lse": self.with_lse}
        out, lse = paged(query, cache, query.shape[-1] ** -0.5, query_rope=rope, **options)
        if not self.with_lse:
            return [out]
        assert lse is not None
        # As a merge weighs it: any value that is not finite stands for no keys.
        return [out, lse.exp().nan_to_num(0, 0, 0)]
