"""Sparse attention, and what the step assumes of it beyond the vendor's documentation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.sparse import SparseAttention
from vllm_npu_spec.proof.compare import (
    DEVICE,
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
from vllm_npu_spec.proof.requests import LATENT, Indexed, Requests, as_set, attend_sharply

COUNT = 2048  # of a selection, in every published model
LENGTHS = [1, 4, 4, 4, 20], [1, 130, COUNT + 2, 2 * COUNT + 9, 20]  # of queries and of keys


def indexer() -> str:
    requests = Requests(*LENGTHS, heads=1, mla=True)
    return remark(*(Indexed(requests, heads).compare(as_set) for heads in (32, 64)))


def sparse_attention() -> str:
    cases = (Indexed(Requests(*LENGTHS, heads=heads, mla=True)) for heads in (3, 16))
    return remark(*(case.compare(attend_sharply) for case in cases))


def kept_selection() -> str:
    """As in a later pass of GLM-5.2's MTP module: the request has keys that were not on offer."""

    def attend_to_fewer(sparse: SparseAttention, selection: Tensor, *tensors: Any) -> Tensor:
        places = torch.arange(COUNT, dtype=torch.int32, device=selection.device)
        first_five = places.masked_fill(places >= 5, -1).repeat(len(selection), 1)
        return attend_sharply(sparse, first_five, *tensors)

    return remark(Indexed(Requests([1] * 3, [6, 9, 600], mla=True)).compare(attend_to_fewer))


def sparse_lengths() -> str:
    """One graph, with no update, serves lengths on both sides of those that it was captured at."""
    requests = Requests([4] * 3, [COUNT + 300] * 3, mla=True)
    case, graph = Indexed(requests), new_graph()
    requests.set_lengths([4, 130, 4])
    output, errors = graph.capture(partial(case.found, attend_sharply)), []
    for seq_lens in ([COUNT + 300, 5, 700], [9, COUNT + 1, 128]):
        requests.set_lengths(seq_lens)
        graph.replay()
        want = on_host(case.expected(attend_sharply))
        errors.append(error_of(on_host(output), want, f"at the lengths {seq_lens}"))
    return remark(*errors)


def sparse_absorbed() -> str:
    """At the sizes of GLM-5, whose heads are wider than DeepSeek's."""
    requests = Requests([1, 4, 20], [130, 4, 300], heads=4, mla=True)
    ups = randn(4, 192, LATENT, scale=192**-0.5), randn(4, LATENT, 256, scale=LATENT**-0.5)
    case, device_ups = Indexed(requests), on_device(ups)

    def absorbed(
        kernels: Kernels, ups: Any, sparse: SparseAttention, selection: Tensor, *tensors: Any
    ) -> Tensor:
        cache, query, rope = tensors
        query = kernels.by_head(query[..., :192], ups[0])
        return kernels.by_head(sparse.attend(query, rope, cache, selection, 0.06), ups[1])

    want = partial(case.expected, partial(absorbed, REFERENCE, in_float32(ups)))
    return remark(compare(partial(case.found, partial(absorbed, DEVICE.kernels, device_ups)), want))
