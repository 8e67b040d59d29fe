"""Sparse attention, and what the step assumes of it beyond the vendor's documentation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.span import KVCache, Span
from vllm_npu_spec.ops.sparse import SparseAttention
from vllm_npu_spec.tools.check.probes.compare import (
    DEVICE,
    DTYPE,
    REFERENCE,
    compare,
    error_of,
    in_float32,
    new_graph,
    on_device,
    on_host,
    randn,
    remark,
)
from vllm_npu_spec.tools.check.probes.requests import BLOCK, LATENT, Requests

WIDTH, COUNT = 128, 2048  # of the indexer's heads and of a selection, in every published model
LENGTHS = [1, 4, 4, 4, 20], [1, 130, COUNT + 2, 2 * COUNT + 9, 20]  # of queries and of keys


class Indexed:
    """Requests with an indexer's inputs, in which no two keys have the same score.

    Each key spells a rank of its own in two digits, both exact in 16 bits. A head reads one digit,
    or with a minus sign nothing but what ReLU hides.
    """

    def __init__(self, requests: Requests, heads: int = 32) -> None:
        self.requests, tokens = requests, sum(requests.query_lens)
        blocks = len(requests.cache.key)
        ranks, digits = torch.randperm(blocks * BLOCK), torch.zeros(blocks * BLOCK, WIDTH)
        digits[:, 0], digits[:, -1] = ranks // 256, ranks % 256
        query, weights = torch.zeros(tokens, heads, WIDTH), torch.ones(tokens, heads)
        query[:, 0, 0], query[:, -1, -1], query[:, 1:-1, -1] = 256, 1, -1
        weights[::2] = -1  # The order turns round for every other token.
        inputs = query, weights, digits.view(blocks, BLOCK, 1, WIDTH)
        self.inputs = [x.to(DTYPE) for x in inputs]
        self._on_device = on_device(self.inputs)

    def expected(self, work: Callable[..., Any]) -> Any:
        paged, *tensors = self.requests.on_host()
        return self._run(work, REFERENCE, paged.span, in_float32(self.inputs), tensors)

    def found(self, work: Callable[..., Any], params: RoleParams) -> Any:
        paged, *tensors = self.requests.on_device(params.get("target"))
        return self._run(work, DEVICE.kernels, paged.span, self._on_device, tensors)

    @staticmethod
    def _run(
        work: Callable[..., Any], kernels: Kernels, span: Span, inputs: Any, tensors: list[Any]
    ) -> Any:
        sparse, (query, weights, pages) = kernels.plan_sparse(span), inputs
        return work(sparse, sparse.select(query, weights, pages, COUNT), *tensors)

    def compare(self, work: Callable[..., Any]) -> float | None:
        """`work` takes the attention, its selection, the cache, the query and its rotary part."""
        return compare(partial(self.found, work), partial(self.expected, work))


def _attend(
    sparse: SparseAttention, selection: Tensor, cache: KVCache, query: Tensor, rope: Tensor
) -> Tensor:
    # At this scale a few keys get most of the weight, so a wrong selection shows.
    return sparse.attend(query, rope, cache, selection, 3 * LATENT**-0.5)


def indexer() -> str:
    """The order within a selection is free, but its unused places come last and hold -1."""

    def as_set(_: SparseAttention, selection: Tensor, *unused: Any) -> list[Tensor]:
        return [selection.float().sort().values.int(), selection < 0]

    requests = Requests(*LENGTHS, heads=1, mla=True)
    return remark(*(Indexed(requests, heads).compare(as_set) for heads in (32, 64)))


def sparse_attention() -> str:
    cases = (Indexed(Requests(*LENGTHS, heads=heads, mla=True)) for heads in (3, 16))
    return remark(*(case.compare(_attend) for case in cases))


def kept_selection() -> str:
    """As in a later pass of GLM-5.2's MTP module: the request has keys that were not on offer."""

    def attend_to_fewer(sparse: SparseAttention, selection: Tensor, *tensors: Any) -> Tensor:
        places = torch.arange(COUNT, dtype=torch.int32, device=selection.device)
        first_five = places.masked_fill(places >= 5, -1).repeat(len(selection), 1)
        return _attend(sparse, first_five, *tensors)

    return remark(Indexed(Requests([1] * 3, [6, 9, 600], mla=True)).compare(attend_to_fewer))


def sparse_lengths() -> str:
    """One graph, with no update, serves lengths on both sides of those that it was captured at."""
    requests = Requests([4] * 3, [COUNT + 300] * 3, mla=True)
    case, graph = Indexed(requests), new_graph()
    requests.set_lengths([4, 130, 4])
    output, errors = graph.capture(partial(case.found, _attend)), []
    for seq_lens in ([COUNT + 300, 5, 700], [9, COUNT + 1, 128]):
        requests.set_lengths(seq_lens)
        graph.replay()
        want = on_host(case.expected(_attend))
        errors.append(error_of(on_host(output), want, f"at the lengths {seq_lens}"))
    return remark(*errors)


def sparse_absorbed() -> str:
    """At the sizes of GLM-5, whose heads are wider than DeepSeek's."""
    requests = Requests([1, 4, 20], [130, 4, 300], heads=4, mla=True)
    ups = randn(4, 192, LATENT, scale=192**-0.5), randn(4, LATENT, 256, scale=LATENT**-0.5)
    case, device_ups = Indexed(requests), on_device(ups)

    def absorbed(
        ups: Any, sparse: SparseAttention, selection: Tensor, cache: KVCache, *query: Tensor
    ) -> Tensor:
        return sparse.absorbed(query[0][..., :192], query[1], cache, selection, 0.06, *ups)

    want = partial(case.expected, partial(absorbed, in_float32(ups)))
    return remark(compare(partial(case.found, partial(absorbed, device_ups)), want))
