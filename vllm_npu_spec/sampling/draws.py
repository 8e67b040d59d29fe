"""The tokens that one step samples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vllm_npu_spec.ops import flat


@dataclass(frozen=True)
class Draws:
    """N draws. Each assumes that the drafts before it are accepted; if not, it is dropped."""

    rows: Tensor  # [N] int64
    positions: Tensor  # [N] int64: where the drawn token will stand
    drafts_before: Tensor  # [N] int64, at most k
    k: int
    tokens: Tensor  # [R, length] int32: every row's text, with its drafts
    first: int = 0  # the place of the first among all draws of the step

    def part(self, which: slice) -> "Draws":
        return replace(
            self,
            rows=self.rows[which],
            positions=self.positions[which],
            drafts_before=self.drafts_before[which],
            first=which.start,
        )

    @property
    def index(self) -> Tensor:
        """[N, 1]: 0 to N - 1."""
        return torch.arange(len(self.rows), device=self.rows.device)[:, None]

    def previous(self, distance: Tensor) -> Tensor:
        """The tokens that stand `distance` ([N, n] or [n], from 1) before each draw."""
        positions = (self.positions[:, None] - distance).clamp(min=0)
        return flat.read(self.tokens, self.rows[:, None], positions)

    def drafts(self) -> tuple[Tensor, Tensor]:
        """[N, k] each: the last k tokens (int64), and which of them are this step's drafts."""
        distance = torch.arange(1, self.k + 1, device=self.rows.device)
        return self.previous(distance).long(), distance <= self.drafts_before[:, None]
