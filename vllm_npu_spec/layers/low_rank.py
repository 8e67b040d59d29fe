"""One layer's share of all resident LoRA adapters. C counts their ranks, laid side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    """Each token goes through all adapters, and keeps the columns of its own.

    The shapes are static, and cost three launches for any mix of adapters.
    """

    down: Tensor  # [parts * C, in]: the parts of a fused layer each have their own
    up: Tensor  # [out, parts * C]
    foreign: Callable[[int | None], Tensor]  # [T, 1, C] bool, for a layer's T tokens or for all

    def add(self, out: Tensor, x: Tensor, foreign: Tensor) -> Tensor:
        low = F.linear(x, self.down)
        # A product with 0 would keep the overflow of another request's adapter.
        low.view(len(x), -1, foreign.shape[-1]).masked_fill_(foreign, 0)
        return torch.addmm(out, low, self.up.T)

    def into_latent(self, query: Tensor) -> Tensor:
        """For MLA's absorbed up-projection: what to add to the pass's first queries, [T, H, in]."""
        up = self.up.unflatten(0, (query.shape[1], -1))[:, : query.shape[2]]
        return self._own(query.transpose(0, 1) @ up).transpose(0, 1) @ self.down

    def out_of_latent(self, attended: Tensor, width: int) -> Tensor:
        """And what to add to their outputs, [T, H, width]."""
        up = self.up.unflatten(0, (attended.shape[1], -1))[:, -width:]
        return (self._own(attended.transpose(0, 1) @ self.down.T) @ up.mT).transpose(0, 1)

    def _own(self, low: Tensor) -> Tensor:
        return low.masked_fill(self.foreign(None)[: low.shape[1], 0], 0)


class AdaptedMethod:
    """In place of a linear layer's own, so that vLLM reduces both terms over the ranks at once."""

    def __init__(self, base: Any, low_rank: LowRank) -> None:
        self.base, self.low_rank = base, low_rank

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self.base.apply(layer, x, bias)
        return self.low_rank.add(out, x, self.low_rank.foreign(len(x)))
