"""Float32 kernels that take one token at a time. `devices/kernels.py` gives their contracts."""

import numpy as np
from numba import float32, njit

from vllm_npu_spec.devices.cpu.ops import compiled_op

ROWS, VECTOR, PAGES = "f4[:, ::1]", "f4[::1]", "f4[:, :, :, ::1]"
# The series of e**x, highest power first. For |x| < 0.35 it is exact to float32.
SERIES = tuple(np.float32(1 / n) for n in (5040, 720, 120, 24, 6, 2, 1, 1))


@njit(fastmath={"contract"})
def exp(x: np.float32) -> np.float32:
    """For x <= 0. Unlike a call to libm, this lets the loop around it be vectorised."""
    halvings = np.rint(max(x, float32(-87)) * float32(1.44269504))
    rest = x - halvings * float32(0.693359375) + halvings * float32(2.12194440e-4)  # ln 2, split
    total = float32(0)
    for term in SERIES:
        total = total * rest + term
    power = np.int32((np.int32(halvings) + 127) << 23).view(np.float32)
    return float32(0) if x < float32(-87) else total * power


@njit(fastmath={"contract", "reassoc"}, error_model="numpy")
def _normalise(out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: np.float32) -> None:
    assert len(x) == len(weight), "the input is not as wide as the weight"
    squares = float32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = float32(1) / np.sqrt(squares / float32(len(x)) + eps)
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@compiled_op(f"{ROWS}, {ROWS}, {VECTOR}, f4")
def rms_norm(out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: np.float32) -> None:
    for row in range(len(x)):
        _normalise(out[row], x[row], weight, eps)


@compiled_op(f"{ROWS}, {ROWS}, {ROWS}, {ROWS}, {VECTOR}, f4", outputs=2)
def add_rms_norm(
    out: np.ndarray,
    total: np.ndarray,
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    eps: np.float32,
) -> None:
    assert x.shape == residual.shape, "the residual has another shape"
    for row in range(len(x)):
        for i in range(x.shape[1]):
            total[row, i] = x[row, i] + residual[row, i]
        _normalise(out[row], total[row], weight, eps)


@compiled_op(f"{ROWS}, {ROWS}")
def swiglu(out: np.ndarray, x: np.ndarray) -> None:
    width = out.shape[1]
    for row in range(len(x)):
        gate, up = x[row, :width], x[row, width:]
        for i in range(width):
            small = exp(-abs(gate[i]))
            sigmoid = (small if gate[i] < 0 else float32(1)) / (float32(1) + small)
            out[row, i] = gate[i] * sigmoid * up[i]


@compiled_op(f"{ROWS}, f4[:, :], i8[:], {ROWS}, i8, i8")
def rope(
    out: np.ndarray, x: np.ndarray, positions: np.ndarray, table: np.ndarray, head: int, neox: int
) -> None:
    half = table.shape[1] // 2
    step, gap = (1, half) if neox else (2, 1)
    for row in range(len(x)):
        assert 0 <= positions[row] < len(table), "a position is outside the rotary table"
        cos, sin = table[positions[row], :half], table[positions[row], half:]
        for first in range(0, x.shape[1], head):
            for i in range(half):
                a, b = np.uint64(first + step * i), np.uint64(first + step * i + gap)
                out[row, a] = x[row, a] * cos[i] - x[row, b] * sin[i]
                out[row, b] = x[row, b] * cos[i] + x[row, a] * sin[i]
            for i in range(first + 2 * half, first + head):
                out[row, i] = x[row, i]


@compiled_op(f"{PAGES}, f4[:, :, :], i4[:], i8")
def write_pages(pages: np.ndarray, x: np.ndarray, slot_mapping: np.ndarray, finite: int) -> None:
    for row, slot in enumerate(slot_mapping):
        assert slot < pages.shape[0] * pages.shape[1], "a slot is outside the cache"
        if slot >= 0:
            entry = pages[slot // pages.shape[1], slot % pages.shape[1]]
            for head in range(x.shape[1]):
                for i in range(x.shape[2]):
                    number = x[row, head, i]
                    entry[head, i] = 0 if finite and not np.isfinite(number) else number
