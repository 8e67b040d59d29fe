"""Kernels that treat each token alone: norm, activation, rope and the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_npu_spec.devices.cuda.tiles import dense_last
from vllm_npu_spec.ops.span import KVCache

TILE = 1024


def _as_heads(x: Tensor) -> tuple[Tensor, int, int]:
    """[T, ..., width] as [T, heads, width], with its token stride and head stride."""
    x = dense_last(x.reshape(-1, x.shape[1:-1].numel(), x.shape[-1]))
    return x, x.stride(0), x.stride(1)


@triton.jit
def _rms_norm(
    x: tl.tensor, x_token: tl.tensor, x_head: tl.tensor,
    residual: tl.tensor, r_token: tl.tensor, r_head: tl.tensor,
    weight: tl.tensor, out: tl.tensor, total: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, PAD: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, PAD)
    live, place = columns < WIDTH, (token * tl.num_programs(1) + head) * WIDTH + columns
    dtype = x.dtype.element_ty
    row = tl.load(x + token * x_token + head * x_head + columns, live, 0.0).to(tl.float32)
    if residual is not None:
        added = tl.load(residual + token * r_token + head * r_head + columns, live, 0.0)
        row = (row + added.to(tl.float32)).to(dtype).to(tl.float32)
        tl.store(total + place, row, live)
    # Rounded before the weight, as transformers does.
    normed = (row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps)).to(dtype).to(tl.float32)
    tl.store(out + place, normed * tl.load(weight + columns, live).to(tl.float32), live)


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the normalised sum and the sum, which without a residual is `x`."""
    out, total = x.new_empty(x.shape), x if residual is None else x.new_empty(x.shape)
    rows, pad = _as_heads(x), triton.next_power_of_2(x.shape[-1])
    added = (None, 0, 0) if residual is None else _as_heads(residual)
    warps = min(max(pad // 512, 1), 16)
    _rms_norm[tuple(rows[0].shape[:2])](
        *rows, *added, weight.contiguous(), out, total, eps, x.shape[-1], pad, num_warps=warps
    )
    return out, total


@triton.jit
def _swiglu(
    x: tl.tensor, x_token: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = columns < WIDTH
    gate = tl.load(x + token * x_token + columns, live).to(tl.float32)
    up = tl.load(x + token * x_token + WIDTH + columns, live).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, live)


def swiglu(x: Tensor) -> Tensor:
    rows, width = dense_last(x.reshape(-1, x.shape[-1])), x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    _swiglu[len(rows), triton.cdiv(width, TILE)](rows, rows.stride(0), out, width, TILE)
    return out


@triton.jit
def _rotate(
    x: tl.tensor, angles: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr, HALF: tl.constexpr, NEOX: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    pairs = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live, pair = pairs < HEADS * HALF, pairs % HALF
    cos, sin = tl.load(angles + pair).to(tl.float32), tl.load(angles + HALF + pair).to(tl.float32)
    first = x + pairs // HALF * HEAD + (pair if NEOX else 2 * pair)
    second = first + (HALF if NEOX else 1)
    a, b = tl.load(first, live).to(tl.float32), tl.load(second, live).to(tl.float32)
    tl.store(first, a * cos - b * sin, live)
    tl.store(second, b * cos + a * sin, live)


@triton.jit
def _rope(
    positions: tl.tensor, table: tl.tensor, table_row: tl.tensor,
    query: tl.tensor, q_token: tl.tensor, key: tl.tensor, k_token: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr,
    HEAD: tl.constexpr, HALF: tl.constexpr, NEOX: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    angles = table + tl.load(positions + token).to(tl.int64) * table_row
    _rotate(query + token * q_token, angles, Q_HEADS, HEAD, HALF, NEOX, TILE)
    _rotate(key + token * k_token, angles, K_HEADS, HEAD, HALF, NEOX, TILE)


def rope(
    positions: Tensor, query: Tensor, key: Tensor, table: Tensor, head: int, neox: bool
) -> tuple[Tensor, Tensor]:
    """Rotates in place."""
    query, key, table = dense_last(query), dense_last(key), dense_last(table)
    heads, half = (query.shape[1] // head, key.shape[1] // head), table.shape[1] // 2
    _rope[len(query), triton.cdiv(max(heads) * half, TILE)](
        positions.contiguous(), table, table.stride(0),
        query, query.stride(0), key, key.stride(0), *heads, head, half, neox, TILE,
    )  # fmt: skip
    return query, key


@triton.jit
def _copy_heads(
    source: tl.tensor, source_head: tl.tensor, target: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, FINITE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    live = at < HEADS * WIDTH
    x = tl.load(source + at // WIDTH * source_head + at % WIDTH, live).to(tl.float32)
    if FINITE:
        x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
    tl.store(target + at, x, live)


@triton.jit
def _write_kv(
    key: tl.tensor, k_token: tl.tensor, k_head: tl.tensor,
    value: tl.tensor, v_token: tl.tensor, v_head: tl.tensor,
    keys: tl.tensor, k_slot: tl.tensor, values: tl.tensor, v_slot: tl.tensor,
    slot_mapping: tl.tensor,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MLA: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slot_mapping + token).to(tl.int64)
    if slot >= 0:
        _copy_heads(key + token * k_token, k_head, keys + slot * k_slot, HEADS, K, MLA, TILE)
        _copy_heads(
            value + token * v_token, v_head, values + slot * v_slot, HEADS, V, not MLA, TILE
        )


def write_kv(key: Tensor, value: Tensor, cache: KVCache, slot_mapping: Tensor) -> None:
    keys, values = (pages.view(-1, pages.shape[2:].numel()) for pages in cache)
    heads, widths = key.shape[1], (key.shape[2], value.shape[2])
    _write_kv[len(slot_mapping), triton.cdiv(heads * max(widths), TILE)](
        *_as_heads(key), *_as_heads(value), keys, keys.stride(0), values, values.stride(0),
        slot_mapping.contiguous(), heads, *widths, cache.is_latent, TILE,
    )  # fmt: skip
