"""What the attention calls of a graph keep between its capture and its replays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

Role = Literal["target", "draft"]
ROLES: tuple[Role, ...] = ("target", "draft")


class Workspace:
    """Scratch tensors that all attention calls of one role share, in all of its graphs.

    Graphs are captured largest first, so a tensor rarely has to grow.
    """

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, torch.dtype], Tensor] = {}

    def take(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A tensor that begins at the start of its storage. The caller must keep it alive.

        It is not zeroed, as a capture would record that and repeat it in each replay.
        """
        size, flat = math.prod(shape), self._tensors.get((name, dtype))
        if flat is None or flat.numel() < size:
            flat = self._tensors[name, dtype] = torch.empty(size, dtype=dtype, device=device)
        return flat[:size].view(shape)


@dataclass(frozen=True)
class GraphParams:
    """One role's share of one graph. Target and draft differ in shapes and in lengths."""

    workspace: Workspace
    tasks: list[Any] = field(default_factory=list)  # calls whose host arguments a replay renews
    warm_up: bool = False  # the pass only allocates the workspace, and nothing is recorded


RoleParams = Mapping[Role, GraphParams]
