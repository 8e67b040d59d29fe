"""Inputs for the CUDA kernels, on the GPU or the CPU."""

import numpy as np
import torch

from vllm_npu_spec.ops.span import Bounds, KVCache, Layout, Span


def layout_of(lens, device):
    return Layout.of(lens, lambda array: torch.from_numpy(array).to(device))


def paged(lens, seq_lens, kv_heads, widths, dtype, device, causal=True, page=16):
    """A span over shuffled pages, with NaN wherever no request has a key."""
    requests, blocks = len(lens), max(seq_lens) // page + 2
    table = (torch.randperm(requests * blocks) + 1).view(requests, blocks).int()
    shape = 1 + requests * blocks, page, kv_heads
    cache = [torch.full((*shape, width), torch.nan, dtype=dtype) for width in widths]
    for row, length in zip(table, seq_lens, strict=True):
        at = torch.arange(length)
        for pages in cache:
            pages[row[at // page], at % page] = torch.randn(length, *pages.shape[2:]).to(dtype)
    exact = torch.tensor(seq_lens, dtype=torch.int32, device=device)
    # Useless bounds: no kernel here may depend on them.
    bounds = Bounds(np.zeros(requests, np.int64), torch.zeros(requests, dtype=torch.int64), 0)
    span = Span(layout_of(lens, device), table.to(device), exact, bounds, None, causal)
    return span, KVCache(*(pages.to(device) for pages in cache))
