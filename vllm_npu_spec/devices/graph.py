"""Graph capture, as every device offers it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from vllm_npu_spec.ops.graph_params import RoleParams

Result = TypeVar("Result")


class Graph(ABC):
    """A recording of device work, with its addresses and host values frozen."""

    def __init__(self, graph_params: RoleParams) -> None:
        self.graph_params = graph_params

    @abstractmethod
    def capture(self, work: Callable[[RoleParams], Result]) -> Result:
        """Record `work(self.graph_params)`. Each replay refills the tensors that it returns.

        `work` may also be run as a warm-up, with no graph_params or with ones that say so.
        """

    @abstractmethod
    def replay(self) -> None:
        """Queue the recorded work."""
