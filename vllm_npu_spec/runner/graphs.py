"""The captured graphs, by batch size, number of drafts and sampler variant."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from vllm_npu_spec.devices.graph import Graph, Result
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops.graph_params import ROLES, GraphParams, RoleParams, Workspace
from vllm_npu_spec.sampling.variant import Variant


class GraphKey(NamedTuple):
    size: int  # segments, with padding
    k: int
    variant: Variant


class CapturedGraphs(Generic[Result]):
    def __init__(self, device: Device) -> None:
        self.device = device
        self.sizes: list[int] = []
        self.workspaces = {role: Workspace() for role in ROLES}
        self._graphs: dict[GraphKey, tuple[Graph, Result]] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, key: GraphKey, work: Callable[[RoleParams], Result]) -> None:
        graph = self.device.new_graph({role: GraphParams(self.workspaces[role]) for role in ROLES})
        self._graphs[key] = graph, graph.capture(work)
        self.sizes = sorted({*self.sizes, key.size})

    def padded_size(self, num_requests: int) -> int | None:
        """None for a batch that is larger than every graph."""
        index = bisect_left(self.sizes, num_requests)
        return self.sizes[index] if index < len(self.sizes) else None

    def replay(self, key: GraphKey) -> Result:
        """The result holds until the next replay of any graph."""
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def tasks_of(self, size: int, k: int) -> list[Any]:
        """Those of the target and the draft, which are the same for every variant."""
        graph = next(graph for key, (graph, _) in self._graphs.items() if key[:2] == (size, k))
        return [task for role in ROLES for task in graph.graph_params[role].tasks]

    def tasks_by_role(self) -> dict[str, int]:
        """The most calls whose arguments one replay renews."""
        graphs = [graph for graph, _ in self._graphs.values()]
        return {
            role: max((len(g.graph_params[role].tasks) for g in graphs), default=0)
            for role in ROLES
        }
