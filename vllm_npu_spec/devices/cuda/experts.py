"""MoE in static shapes: sort the choices by expert, then run two grouped matmuls.

A choice is one of a token's top-k. Only the weights of chosen experts are read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_npu_spec.devices.cuda.tiles import count_programs, dense_last, find_tile, padded
from vllm_npu_spec.ops.kernels import Experts
from vllm_npu_spec.ops.packed import Packed

COLUMNS = 64
DEPTH_BYTES = 128


@triton.jit
def _grouped_linear(
    x: tl.tensor, x_row: tl.tensor,  # a row for every `SHARE` choices
    weight: tl.tensor,  # [experts, OUT, IN], or twice OUT for gate and up
    out: tl.tensor,  # [choices, OUT]
    factors: tl.tensor,  # [choices] to scale by; None applies SwiGLU instead
    order: tl.tensor, starts: tl.tensor, owner: tl.tensor, experts: tl.tensor,
    SHARE: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, row, end = find_tile(starts, owner, experts, 1, ROWS)
    if row >= end:
        return
    rows = row + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    choice = tl.load(order + rows, rows < end, 0)
    inputs = x + (choice // SHARE * x_row)[:, None]
    matrix = expert.to(tl.int64) * (2 * OUT if factors is None else OUT)
    weights = weight + ((matrix + columns % OUT) * IN)[None, :]

    result, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, IN, DEPTH):
        at = first + tl.arange(0, DEPTH)
        a = tl.load(inputs + at[None, :], at[None, :] < IN, 0.0)
        b = tl.load(weights + at[:, None], at[:, None] < IN, 0.0)
        result = tl.dot(a, b, result, input_precision="ieee")
        if factors is None:
            b = tl.load(weights + OUT * IN + at[:, None], at[:, None] < IN, 0.0)
            up = tl.dot(a, b, up, input_precision="ieee")
    if factors is None:
        result *= tl.sigmoid(result) * up
    else:
        result *= tl.load(factors + choice)[:, None]
    live = (rows < end)[:, None] & (columns < OUT)[None, :]
    tl.store(out + choice[:, None] * OUT + columns[None, :], result, live)


def pack_experts(gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
    edges = torch.arange(len(down) + 1, dtype=torch.int32, device=down.device)
    return Packed(_experts, gate_up.contiguous(), down.contiguous(), edges, first, total)


def _experts(
    gate_up: Tensor, down: Tensor, edges: Tensor, first: int, total: int,
    x: Tensor, weights: Tensor, ids: Tensor,
) -> Tensor:  # fmt: skip
    local, hidden, inner = down.shape
    choices, top_k = ids.numel(), ids.shape[1]
    owner, order = (ids.flatten() - first).sort(stable=True)
    starts = torch.searchsorted(owner, edges, out_int32=True)
    rows = min(padded(choices // total), 64)
    programs = count_programs(local, choices, choices, rows)

    def linear(x: Tensor, weight: Tensor, out: Tensor, factors: Tensor | None) -> Tensor:
        _grouped_linear[programs, triton.cdiv(out.shape[1], COLUMNS)](
            x, x.stride(0), weight, out, factors, order, starts, owner, local,
            SHARE=top_k if factors is None else 1, IN=x.shape[1], OUT=out.shape[1],
            ROWS=rows, COLUMNS=COLUMNS, DEPTH=DEPTH_BYTES // x.itemsize,
        )  # fmt: skip
        return out

    gated = linear(dense_last(x), gate_up, x.new_empty(choices, inner), None)
    # The choices of other ranks' experts are in no group, and stay zero.
    parts = linear(gated, down, x.new_zeros(choices, hidden), weights.contiguous())
    return parts.view(-1, top_k, hidden).sum(1)
