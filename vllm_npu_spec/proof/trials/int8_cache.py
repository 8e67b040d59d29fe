"""Trials of sparse attention on an int8 cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.ops import int8_cache
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.sparse import SparseAttention
from vllm_npu_spec.proof.compare import DEVICE, REFERENCE, on_device
from vllm_npu_spec.proof.requests import BLOCK, INDEX_WIDTH, LATENT, Requests, as_set
from vllm_npu_spec.proof.trials.attention import lengths_of
from vllm_npu_spec.proof.trials.trial import INT8_LIMIT, Load, Trial, on_both


def quantize(load: Load, width: int) -> Trial:
    def prepare(kernels: Kernels, x: Tensor) -> Callable[[], Any]:
        return lambda: [part.float() for part in kernels.quantize(x)]

    return on_both(prepare, load.randn(load.tokens, 1, 4, width), limit=INT8_LIMIT)


def _ranked_keys(load: Load, blocks: int, heads: int) -> list[Tensor]:
    """Each key spells a rank of its own in three digits, and three heads read one each."""
    ranks, scales = torch.randperm(blocks * BLOCK), torch.randint(1, 3, (blocks * BLOCK, 1))
    keys = torch.zeros(blocks * BLOCK, INDEX_WIDTH, dtype=torch.int8)
    query = torch.zeros(load.tokens, heads, INDEX_WIDTH, dtype=torch.int8)
    weights = torch.ones(load.tokens, heads)
    query[:, :, 0] = -1  # what ReLU hides
    for digit, (head, place) in enumerate([(0, 0), (1, 70), (-1, -1)]):
        keys[:, place] = ranks // 64**digit % 64 * (2 // scales[:, 0])
        query[:, head, 0], weights[:, head] = 0, 64.0 ** (digit - 2)
        query[:, head, place] = 64
    weights[::2] *= -1
    pages = (x.view(blocks, BLOCK, 1, -1) for x in (keys, scales.half()))
    return [query, weights.half(), *pages]


def _trial(attends: bool, load: Load, heads: int, index_heads: int, count: int) -> Trial:
    lens = [load.rows] * load.segments, lengths_of(load)
    requests = Requests(*lens, heads, mla=True, prefix=True, dtype=load.dtype)
    cache = requests.cache
    index = _ranked_keys(load, len(cache.key), index_heads)
    packed = int8_cache.pack(cache.key, cache.value, REFERENCE.quantize)
    device_index, device_packed = on_device((index, packed))

    def run(sparse: SparseAttention, index: Any, pages: Tensor, *query: Tensor) -> Any:
        selection = sparse.select_int8(index[0], index[1], index[2], index[3], count)
        if not attends:
            return as_set(sparse, selection)
        own, rope = (x.to(load.dtype) for x in query)
        return sparse.attend_int8(own, rope, pages, selection, 3 * LATENT**-0.5)

    def found(graph_params: RoleParams) -> Any:
        paged, _, *query = requests.on_device(graph_params.get("target"))
        return run(DEVICE.kernels.plan_sparse(paged.span), device_index, device_packed, *query)

    def expected() -> Any:
        paged, _, *query = requests.on_host()
        return run(REFERENCE.plan_sparse(paged.span), index, packed, *query)

    change = partial(requests.set_lengths, lengths_of(load, 2))
    return Trial(lambda graph_params: partial(found, graph_params), expected, change=change)


int8_indexer, int8_attention = partial(_trial, False), partial(_trial, True)
