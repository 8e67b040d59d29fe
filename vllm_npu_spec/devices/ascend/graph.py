"""ACL graphs, whose attention calls get new host lengths for each replay."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch_npu import npu

from vllm_npu_spec.devices.graph import Graph, Result
from vllm_npu_spec.ops.graph_params import ROLES, RoleParams


class Task:
    """A captured call that waits, in each replay, until the host has renewed its lengths.

    `launch` must hold every tensor of the call: an update passes all arguments again. A steady
    task keeps its arguments while its lengths stay the same, and is then only released.
    """

    def __init__(
        self,
        launch: Callable[[list[int]], object],
        lengths: Callable[[], list[int]],
        is_steady: bool,
    ) -> None:
        self.launch, self.lengths, self.is_steady = launch, lengths, is_steady
        self._held = lengths()
        self.event = npu.ExternalEvent()
        stream = npu.current_stream()
        self.event.wait(stream)
        self.event.reset(stream)
        npu.graph_task_group_begin(stream)
        launch(self._held)
        self.handle = npu.graph_task_group_end(stream)

    def update(self, stream: Any, lengths: list[int]) -> None:
        if not self.is_steady or lengths != self._held:
            npu.graph_task_update_begin(stream, self.handle)
            self.launch(lengths)
            npu.graph_task_update_end(stream)
            self._held = lengths
        self.event.record(stream)


class AclGraph(Graph):
    def __init__(self, graph_params: RoleParams, pool: Any, update_stream: Any) -> None:
        super().__init__(graph_params)
        self._graph, self._pool, self._update_stream = npu.NPUGraph(), pool, update_stream
        self._replay_blocks = os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1"

    def capture(self, work: Callable[[RoleParams], Result]) -> Result:
        # Operators and collectives set themselves up on first use. Allocated now, the workspaces
        # also stay out of the graphs' pool, where other operators' results would overwrite them.
        work({role: replace(each, warm_up=True) for role, each in self.graph_params.items()})
        with npu.graph(self._graph, pool=self._pool):
            result = work(self.graph_params)
        self._tasks: list[Task] = [task for role in ROLES for task in self.graph_params[role].tasks]
        return result

    def replay(self) -> None:
        # All that can fail comes first: a replay whose events are never recorded hangs the card.
        # The layers of a pass share one function, and so one list.
        lengths = {source: source() for source in {task.lengths for task in self._tasks}}
        # Without this wait, an update could overwrite a task that the last replay has yet to run.
        # After the replay, it would deadlock.
        self._update_stream.wait_stream(npu.current_stream())
        if not self._replay_blocks:
            self._graph.replay()
        with npu.stream(self._update_stream):
            for task in self._tasks:
                task.update(self._update_stream, lengths[task.lengths])
        if self._replay_blocks:
            self._graph.replay()
