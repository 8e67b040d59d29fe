"""One split-KV attention kernel: paged or dense, causal or not, GQA or MLA, with log-sum-exp.

A row is one head of one token. The rows that share a KV head share a tile, so K+1 queries read
the keys once. Lengths are read on the device, and each split takes an equal share of them.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_npu_spec.devices.cuda.tiles import MIN_DOT, count_programs, dense_last, find_tile, padded
from vllm_npu_spec.ops.span import Layout

Scratch = Callable[[str, tuple[int, ...]], Tensor]  # (name, shape) -> float32, of any content
MAX_SPLITS = 32
TILE_BYTES = 32 << 10  # of a tile's queries, and of its keys with their values


def count_splits(programs: int, processors: int) -> int:
    """The least power of two that gives each multiprocessor two programs."""
    return min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(2 * processors, programs)))


@triton.jit
def _load(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(rows[:, None] + columns, live[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def _attend(
    query: tl.tensor, q_token: tl.tensor, q_head: tl.tensor,
    rope: tl.tensor, r_token: tl.tensor, r_head: tl.tensor,
    key: tl.tensor, k_slot: tl.tensor, k_head: tl.tensor,
    value: tl.tensor, v_slot: tl.tensor, v_head: tl.tensor,
    table: tl.tensor, table_row: tl.tensor, seq_lens: tl.tensor,
    starts: tl.tensor, owner: tl.tensor, requests: tl.tensor,
    out: tl.tensor,  # [T, H, splits, WIDTH]
    lse: tl.tensor,  # [T, H, splits]
    scale: tl.tensor,
    GROUP: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
    K: tl.constexpr, K_PAD: tl.constexpr, V: tl.constexpr, V_PAD: tl.constexpr,
    MLA: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    request, row, rows_end = find_tile(starts, owner, requests, GROUP, ROWS)
    if row >= rows_end:
        return
    kv_head, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    rows = row + tl.arange(0, ROWS)
    live = rows < rows_end
    token, head = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    q = _load(query + token * q_token + head * q_head, live, K, K_PAD)
    if MLA:
        q_rope = _load(rope + token * r_token + head * r_head, live, V, V_PAD)

    # The tile sees the keys from `low` to `high`, and this split its share of those.
    low, high = 0, tl.load(seq_lens + request).to(tl.int32)
    if CAUSAL:
        shift = high - rows_end // GROUP  # from a token's index to its position
        position = (rows // GROUP + shift)[:, None]
        high = tl.minimum(high, (row + ROWS - 1) // GROUP + shift + 1)
        if WINDOW:
            low = tl.maximum(0, row // GROUP + shift - WINDOW + 1)
    share = tl.cdiv(tl.maximum(high - low, 0), splits * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row without keys makes no NaN
    mass = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, WIDTH_PAD], tl.float32)
    for first in range(low, high, KEYS):
        at = first + tl.arange(0, KEYS)
        there = at < high
        if PAGE:
            page = tl.load(table + request * table_row + at // PAGE, there, 0)
            slot = page.to(tl.int64) * PAGE + at % PAGE
        else:
            slot = tl.load(starts + request).to(tl.int64) + at
        k = _load(key + slot * k_slot + kv_head * k_head, there, K, K_PAD)
        v = _load(value + slot * v_slot + kv_head * v_head, there, V, V_PAD)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MLA:
            scores = tl.dot(q_rope, tl.trans(v), scores, input_precision="ieee")
            v = k
        visible = there[None, :]
        if CAUSAL:
            visible = visible & (at[None, :] <= position)
            if WINDOW:
                visible = visible & (at[None, :] > position - WINDOW)
        scores = tl.where(visible, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        mass, peak = mass * fade + tl.sum(weights, 1), new_peak

    place = (token * tl.num_programs(1) * GROUP + head) * splits + split
    columns = tl.arange(0, WIDTH_PAD)[None, :]
    result = total / tl.where(mass == 0, 1.0, mass)[:, None]
    tl.store(out + place[:, None] * WIDTH + columns, result, live[:, None] & (columns < WIDTH))
    tl.store(lse + place, peak + tl.log(mass), live)


@triton.jit
def _merge(
    parts: tl.tensor, part_lse: tl.tensor, out: tl.tensor, lse: tl.tensor,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.arange(0, WIDTH_PAD)
    places = row * SPLITS + tl.arange(0, SPLITS)
    lses = tl.load(part_lse + places)
    peak = tl.maximum(tl.max(lses), -1e30)
    weights = tl.exp(lses - peak)
    mass = tl.sum(weights)
    values = _load(parts + places * WIDTH, weights != 0, WIDTH, WIDTH_PAD)
    total = tl.sum(values * weights[:, None], 0)
    tl.store(out + row * WIDTH + columns, total / tl.where(mass == 0, 1.0, mass), columns < WIDTH)
    tl.store(lse + row, peak + tl.log(mass))


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    """[..., heads, width] as a pointer with its token stride and head stride."""
    x = dense_last(x).view(-1, *x.shape[-2:])
    return x, x.stride(0), x.stride(1)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    seq_lens: Tensor,
    scale: float,
    *,
    processors: int,
    causal: bool,
    table: Tensor | None = None,
    query_rope: Tensor | None = None,
    window: int | None = None,
    scratch: Scratch | None = None,
) -> tuple[Tensor, Tensor]:
    """Key and value are pages if there is a `table`. Else they begin where the queries begin."""
    tokens, heads, key_width = query.shape
    mla, kv_heads, value_width = query_rope is not None, key.shape[-2], value.shape[-1]
    width, group = key_width if mla else value_width, heads // kv_heads
    out = query.new_empty(tokens, heads, width)
    lse = query.new_empty(tokens, heads, dtype=torch.float32)

    fit = TILE_BYTES // (padded(max(key_width, width)) * query.itemsize)
    requests, longest = len(layout.host_lens), max(layout.host_lens) * group
    rows = max(MIN_DOT, min(padded(longest), fit, 64))
    programs = count_programs(requests, tokens * group, longest, rows)
    splits = count_splits(programs * kv_heads, processors)
    parts, part_lse = out, lse
    if splits > 1:
        scratch = scratch or (lambda name, shape: lse.new_empty(shape))
        parts = scratch("parts", (tokens, heads, splits, width))
        part_lse = scratch("part_lse", (tokens, heads, splits))

    _attend[programs, kv_heads, splits](
        *_strided(query), *_strided(query if query_rope is None else query_rope),
        *_strided(key), *_strided(value),
        table, 0 if table is None else table.stride(0), seq_lens,
        layout.query_start_loc, layout.segment, requests, parts, part_lse, scale,
        GROUP=group, PAGE=0 if table is None else key.shape[1], CAUSAL=causal, WINDOW=window or 0,
        K=key_width, K_PAD=padded(key_width), V=value_width, V_PAD=padded(value_width),
        MLA=mla, WIDTH=width, WIDTH_PAD=padded(width),
        ROWS=rows, KEYS=max(MIN_DOT, min(fit if mla else fit // 2, 64)),
        num_warps=8 if rows * padded(width) > 8192 or query.itemsize == 4 else 4, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * heads,)](parts, part_lse, out, lse, splits, width, padded(width))
    return out, lse
