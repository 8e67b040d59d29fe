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


class PackedLinear:
    """A float32 or bfloat16 weight as [STRANDS, out / LANES, steps, LANES] of 32 bits each."""

    def __init__(self, weight: Tensor, memory: WeightMemory) -> None:
        self.width, self.depth = weight.shape
        self.padding = -self.depth % (2 * STRANDS)
        if self.padding or self.width % LANES:
            weight = F.pad(weight, (0, self.padding, 0, -self.width % LANES))
        # Most float32 models were stored in bfloat16. Their zero bits need not be kept or read.
        wide = weight.dtype == torch.float32 and (weight.numpy().view(np.int32) & 0xFFFF).any()
        self.itemsize = 4 if wide else 2
        if not wide:
            weight = weight.bfloat16().contiguous().view(torch.int32)
        panels = weight.unflatten(1, (-1, STRANDS)).unflatten(0, (-1, LANES)).permute(3, 0, 2, 1)
        self.panels = memory.take(weight.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[-1] != self.depth:  # The kernel checks no bounds.
            raise RuntimeError(f"A layer that takes {self.depth} features got {x.shape[-1]}.")
        if x.dim() != 2:
            return self(x.reshape(-1, x.shape[-1]), bias).view(*x.shape[:-1], self.width)
        if self.padding:
            x = F.pad(x, (0, self.padding))
        out = torch.empty((x.shape[0], self.panels.shape[1] * LANES), dtype=torch.float32)
        matmul(out, (x if x.dtype == torch.float32 else x.float()).contiguous(), self.panels)
        if self.width % LANES:
            out = out[:, : self.width].contiguous()
        if bias is not None:
            out += bias
        return out if x.dtype == torch.float32 else out.to(x.dtype)
