"""The tokens that one step samples."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Draws:
    """N draws. Each assumes that the drafts before it are accepted; if not, it is dropped."""

    rows: Tensor  # [N] int64
    positions: Tensor  # [N] int64: where the drawn token will stand
    drafts_before: Tensor  # [N] int64, at most k
    k: int
    tokens: Tensor  # [R, length] int32: every row's text, with its drafts

    def previous(self, distance: Tensor) -> Tensor:
        """The tokens that stand `distance` ([N, n] or [n], from 1) before each draw."""
        positions = (self.positions[:, None] - distance).clamp(min=0)
        return self.tokens[self.rows[:, None], positions]

    def drafts(self) -> tuple[Tensor, Tensor]:
        """[N, k] each: the last k tokens (int64), and which of them are this step's drafts."""
        distance = torch.arange(1, self.k + 1, device=self.rows.device)
        return self.previous(distance).long(), distance <= self.drafts_before[:, None]
