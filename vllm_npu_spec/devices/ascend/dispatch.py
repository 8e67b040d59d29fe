"""Send each token only to the ranks of its experts, and the results back."""

import os
from dataclasses import dataclass
from typing import Any

import torch_npu
from torch import Tensor

MOST_TOKENS = 256  # of a rank


def most_tokens(hidden: int, top_k: int, experts: int) -> int:
    """Of a rank, by the operator's formula for HCCL's buffer on Atlas A3, which needs the most."""

    def aligned(size: int, to: int) -> int:
        return -(-size // to) * to

    sent, returned = aligned(aligned(2 * hidden, 32) + 64, 512), aligned(2 * hidden, 512)
    a_token = 2 * (experts * sent + (top_k + 1) * returned)
    return min(MOST_TOKENS, (int(os.environ.get("HCCL_BUFFSIZE", 200)) << 20) // a_token)


@dataclass(frozen=True)
class Dispatch:
    """Takes the place of `LocalExperts`. Every rank must bring the same number of tokens."""

    group: str  # of a communicator that nothing else uses
    ranks: int
    rank: int
    experts: int

    def sort(
        self, x: Tensor, ids: Tensor, quantize: bool = False
    ) -> tuple[Tensor, Any, Tensor, Tensor]:
        rows, steps, sources, counts, received, _, _ = torch_npu.npu_moe_distribute_dispatch_v2(
            x, ids, self.group, self.ranks, self.rank, self.experts, quant_mode=2 * quantize
        )
        return rows, (ids, sources, received), counts, steps

    def combine(self, rows: Tensor, places: Any, weights: Tensor) -> Tensor:
        return torch_npu.npu_moe_distribute_combine_v2(
            rows, *places, weights, self.group, self.ranks, self.rank, self.experts
        )
