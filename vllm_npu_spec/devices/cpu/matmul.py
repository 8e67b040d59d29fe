"""Matmul that reads each weight once, as fast as memory gives it, for several rows as for one.

Library kernels take far longer for four rows than for one, and then speculation cannot pay.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from vllm_npu_spec.devices.cpu.ops import compiled_op
from vllm_npu_spec.devices.cpu.tile import LANES, multiply
from vllm_npu_spec.ops.packed import Packed

STRANDS = 4  # A core reads four distant streams half again as fast as one.
ROW_CHUNK = 96  # keeps a long prefill's input in cache while the panels pass
CHUNK_BYTES = 64 << 20
LINE = 64


@compiled_op(
    "f4[:, ::1], f4[:, ::1], f4[:, :, :, ::1]",
    "f4[:, ::1], f4[:, ::1], i4[:, :, :, ::1]",
    parallel=True,
)
def matmul(out: np.ndarray, x: np.ndarray, panels: np.ndarray) -> None:
    for first in range(0, len(x), ROW_CHUNK):
        for panel in prange(panels.shape[1]):
            sums = out[first : first + ROW_CHUNK, panel * LANES : (panel + 1) * LANES]
            for row in range(len(sums)):
                for lane in range(LANES):
                    sums[row, lane] = 0
            strands = panels[0, panel], panels[1, panel], panels[2, panel], panels[3, panel]
            multiply(sums, x[first : first + ROW_CHUNK], strands)


class WeightMemory:
    """Cuts weights from large NumPy arrays, which get huge pages where single weights would not."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Tensor:
        if len(self._rest) < nbytes + LINE:
            self._rest = np.empty(max(CHUNK_BYTES, nbytes + LINE), np.uint8)
        start = -self._rest.ctypes.data % LINE
        taken, self._rest = self._rest[start : start + nbytes], self._rest[start + nbytes :]
        return torch.from_numpy(taken)


def pack_panels(weight: Tensor, memory: WeightMemory) -> Packed[Tensor]:
    """A float32 or bfloat16 weight as [STRANDS, out / LANES, steps, LANES] of 32 bits each."""
    width, depth = weight.shape
    if depth % (2 * STRANDS) or width % LANES:
        weight = F.pad(weight, (0, -depth % (2 * STRANDS), 0, -width % LANES))
    # Most float32 models were stored in bfloat16. Their zero bits need not be kept or read.
    if weight.dtype != torch.float32 or not (weight.numpy().view(np.int32) & 0xFFFF).any():
        weight = weight.bfloat16().contiguous().view(torch.int32)
    panels = weight.unflatten(1, (-1, STRANDS)).unflatten(0, (-1, LANES)).permute(3, 0, 2, 1)
    own = memory.take(weight.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)
    return Packed(_linear, own, width, depth)


def _linear(panels: Tensor, width: int, depth: int, x: Tensor, bias: Tensor | None) -> Tensor:
    if x.shape[-1] != depth:  # The kernel checks no bounds.
        raise RuntimeError(f"A layer that takes {depth} features got {x.shape[-1]}.")
    if x.dim() != 2:
        return _linear(panels, width, depth, x.reshape(-1, depth), bias).view(*x.shape[:-1], width)
    if padding := -depth % (2 * STRANDS):
        x = F.pad(x, (0, padding))
    out = torch.empty((x.shape[0], panels.shape[1] * LANES), dtype=torch.float32)
    matmul(out, (x if x.dtype == torch.float32 else x.float()).contiguous(), panels)
    if width % LANES:
        out = out[:, :width].contiguous()
    if bias is not None:
        out += bias
    return out if x.dtype == torch.float32 else out.to(x.dtype)
