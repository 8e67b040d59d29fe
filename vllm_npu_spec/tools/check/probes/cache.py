"""Writes to the paged cache. Whole caches are compared, so that a stray write shows."""

import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.span import KVCache
from vllm_npu_spec.proof.compare import (
    DEVICE,
    DTYPE,
    LARGE,
    REFERENCE,
    compare,
    compare_kernel,
    large_empty,
    on_device,
    randn,
    remark,
)
from vllm_npu_spec.proof.requests import BLOCK, LATENT, ROTARY, Requests
from vllm_npu_spec.tools.check.probes.attention import by_slack_rows


def _write(slots: list[int]) -> str:
    def write(kernels: Kernels, key: Tensor, value: Tensor, pool: Tensor, at: Tensor) -> Tensor:
        # One block of margin either side of each cache catches a write out of bounds.
        pool = pool.clone()
        parts = pool.split([5 * BLOCK * x[0].numel() for x in (key, value)])
        pages = [p.view(5, BLOCK, *x.shape[1:]) for p, x in zip(parts, (key, value), strict=True)]
        kernels.write_kv(key, value, KVCache(pages[0][1:4], pages[1][1:4]), at)
        return pool.view(-1, 64)

    errors = []
    for heads, *widths in (2, 128, 128), (1, LATENT, ROTARY):
        key, value = (randn(len(slots), heads, width) for width in widths)
        pool = randn(5 * BLOCK * heads * sum(widths))
        errors.append(compare_kernel(write, key, value, pool, torch.tensor(slots).int()))
    return remark(*errors)


def write_kv() -> str:
    return _write([BLOCK, 0, BLOCK - 1, 3 * BLOCK - 1, 5])


def padding_slot() -> str:
    return _write([-1, BLOCK + 3, -1, -1, 7, -1])


@by_slack_rows()
def overlapping_views() -> str:
    """The keys' spare blocks are the values' first, and neither starts at the pool's start."""
    requests, spare = Requests([4, 1], [130, 7]), 2
    host, blocks = requests.cache, len(requests.cache.key)
    margin = randn(spare, *host.key.shape[1:])
    pool = on_device(torch.cat([margin, *host, margin]))
    views = (pool[first : first + blocks + spare] for first in (spare, spare + blocks))
    requests.device_cache = KVCache(*views)
    key, value, slots = randn(2, 2, 128), randn(2, 2, 128), requests.table[:, 0] * BLOCK + 3
    REFERENCE.write_kv(key, value, host, slots)
    key, value, slots = on_device((key, value, slots))

    def work(params: RoleParams) -> list[Tensor]:
        DEVICE.kernels.write_kv(key, value, requests.device_cache, slots)
        return [*requests.attend(params.get("target")), pool.clone()]

    whole = torch.cat([margin, *host, margin])
    return remark(compare(work, lambda: [*requests.expected(), whole]))


def large_pool() -> str:
    """The last layer's pages lie past 2^31 elements."""
    requests = Requests([4, 1], [130, 7])
    host, (blocks, *page) = requests.cache, requests.cache.key.shape
    first = LARGE // host.key[0].numel()
    pool = large_empty((first + 2 * blocks, *page), DTYPE)
    pool[first:] = on_device(torch.cat(host))
    requests.device_cache = KVCache(*pool[first:].split(blocks))
    key, value, slots = randn(2, 2, 128), randn(2, 2, 128), requests.table[:, 0] * BLOCK + 3
    REFERENCE.write_kv(key, value, host, slots)
    key, value, slots = on_device((key, value, slots))

    def work(_: RoleParams) -> list[Tensor]:
        DEVICE.kernels.write_kv(key, value, requests.device_cache, slots)
        return [*requests.attend(None), pool[first:]]

    return remark(compare(work, lambda: [*requests.expected(), torch.cat(host)], captured=False))
