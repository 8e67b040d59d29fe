"""Made-up requests over a paged cache of random keys, on the host and on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import GraphParams, RoleParams
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.span import Bounds, KVCache, Layout, Span
from vllm_npu_spec.ops.sparse import SparseAttention
from vllm_npu_spec.proof.compare import (
    DEVICE,
    DTYPE,
    REFERENCE,
    compare,
    in_float32,
    on_device,
    randn,
)

BLOCK = DEVICE.block_size
LATENT, ROTARY = 512, 64
INDEX_WIDTH = 128
ROOM = 384  # keys past the longest request, which a way may declare and must hide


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
    prefix: bool = False  # they share their first half, in a cache that has room for them all
    dtype: torch.dtype = DTYPE

    def __post_init__(self) -> None:
        count, tokens = len(self.seq_lens), sum(self.query_lens)
        width = -(-(max(self.seq_lens) + self.slack + ROOM) // BLOCK)
        blocks = width if self.shared else count * width
        self.table = (torch.randperm(blocks) + 1).int().view(-1, width).expand(count, -1).clone()
        if self.prefix:
            self.table[1:, : width // 2] = self.table[:1, : width // 2]
        widths = (LATENT, ROTARY) if self.mla else (self.head_size, self.head_size)
        pages = blocks + 1, BLOCK, 1 if self.mla else self.kv_heads
        draw = partial(randn, dtype=self.dtype)
        self.cache = KVCache(*(draw(*pages, size) for size in widths))
        self.query = draw(tokens, self.heads, widths[0])
        self.rope = draw(tokens, self.heads, ROTARY) if self.mla else None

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
        return DEVICE.kernels.plan_attention(span, self.mla), self.device_cache, query, rope

    def expected(self) -> list[Tensor]:
        return self.run(*self.on_host())

    def attend(self, params: GraphParams | None) -> list[Tensor]:
        return self.run(*self.on_device(params))

    def compare(self) -> float | None:
        return compare(lambda params: self.attend(params.get("target")), self.expected)

    def run(self, paged: PagedAttention, cache: KVCache, query: Tensor, rope: Any) -> list[Tensor]:
        options: dict[str, Any] = {"window": self.window, "with_lse": self.with_lse}
        out, lse = paged(query, cache, query.shape[-1] ** -0.5, query_rope=rope, **options)
        if not self.with_lse:
            return [out]
        assert lse is not None
        # As a merge weighs it: any value that is not finite stands for no keys.
        return [out, lse.exp().nan_to_num(0, 0, 0)]


class Indexed:
    """Requests with an indexer's inputs, in which no two keys have the same score.

    Each key spells a rank of its own in two digits, both exact in 16 bits. A head reads one digit,
    or with a minus sign nothing but what ReLU hides.
    """

    def __init__(self, requests: Requests, heads: int = 32, count: int = 2048) -> None:
        self.requests, tokens = requests, sum(requests.query_lens)
        self.count, blocks = count, len(requests.cache.key)
        ranks, digits = torch.randperm(blocks * BLOCK), torch.zeros(blocks * BLOCK, INDEX_WIDTH)
        digits[:, 0], digits[:, -1] = ranks // 256, ranks % 256
        query, weights = torch.zeros(tokens, heads, INDEX_WIDTH), torch.ones(tokens, heads)
        query[:, 0, 0], query[:, -1, -1], query[:, 1:-1, -1] = 256, 1, -1
        weights[::2] = -1  # The order turns round for every other token.
        inputs = query, weights, digits.view(blocks, BLOCK, 1, INDEX_WIDTH)
        self.inputs = [x.to(requests.dtype) for x in inputs]
        self._on_device = on_device(self.inputs)

    def expected(self, work: Callable[..., Any]) -> Any:
        paged, *tensors = self.requests.on_host()
        return self._run(work, REFERENCE, paged.span, in_float32(self.inputs), tensors)

    def found(self, work: Callable[..., Any], params: RoleParams) -> Any:
        paged, *tensors = self.requests.on_device(params.get("target"))
        return self._run(work, DEVICE.kernels, paged.span, self._on_device, tensors)

    def _run(
        self,
        work: Callable[..., Any],
        kernels: Kernels,
        span: Span,
        inputs: Any,
        tensors: list[Any],
    ) -> Any:
        sparse, (query, weights, pages) = kernels.plan_sparse(span), inputs
        return work(sparse, sparse.select(query, weights, pages, self.count), *tensors)

    def compare(self, work: Callable[..., Any]) -> float | None:
        """`work` takes the attention, its selection, the cache, the query and its rotary part."""
        return compare(partial(self.found, work), partial(self.expected, work))


def attend_sharply(
    sparse: SparseAttention, selection: Tensor, cache: KVCache, query: Tensor, rope: Tensor
) -> Tensor:
    # At this scale a few keys get most of the weight, so a wrong selection shows.
    return sparse.attend(query, rope, cache, selection, 3 * LATENT**-0.5)


def as_set(_: SparseAttention, selection: Tensor, *unused: Any) -> list[Tensor]:
    """The order within a selection is free, but its unused places come last and hold -1."""
    return [selection.float().sort().values.int(), selection < 0]
