"""Graphs, external events and task updates.

A replay runs, whole, once every event that it waits for has been recorded. Until then it is
pending, and whatever would wait for it is reported instead of hanging. The rig is stricter than
the device in one way: a task needs an update for each replay, unless a mask holds its real lengths.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._ops import OpOverload

from vllm_npu_spec.tools.sim import counters, streams, strict
from vllm_npu_spec.tools.sim.errors import (
    CaptureError,
    DeadlockError,
    MissedUpdateError,
    RaceError,
    SimError,
    UpdateError,
    require,
)
from vllm_npu_spec.tools.sim.kernels.registry import complete
from vllm_npu_spec.tools.sim.state import STATE
from vllm_npu_spec.tools.sim.tape import Tape
from vllm_npu_spec.tools.sim.tensors import freeze, map_leaves, storage_id

_UPDATABLE = "npu::npu_fused_infer_attention_score_v2.out"
_pools = itertools.count(1)


def _fixed_part(arguments: dict) -> dict:
    """What an update must leave as captured: all but addresses and the values of the lengths."""
    fixed = map_leaves(lambda tensor: (tensor.dtype, tuple(tensor.shape)), arguments)
    del fixed["workspace"]  # the kernel checks its size
    return fixed | {
        name: len(fixed[name] or ()) for name in ("actual_seq_qlen", "actual_seq_kvlen")
    }


class Task:
    """The handle of one task group."""

    def __init__(self, graph: "NPUGraph", gate: "ExternalEvent | None") -> None:
        self.graph, self.gate = graph, gate
        self.op: Any = None
        self.arguments: dict = {}
        self.fixed: dict = {}
        self.is_renewed = False  # since a dry run last asked
        self.updated_on: streams.Stream | None = None  # since the last replay

    def capture(self, op: OpOverload, arguments: dict) -> None:
        alone = self.op is None and op.name() == _UPDATABLE
        require(alone, f"a task group holds attention's `.out` alone, not {op}", CaptureError)
        require(arguments["workspace"] is not None, "a task needs a workspace", CaptureError)
        self.op, self.arguments, self.fixed = op, freeze(arguments), _fixed_part(arguments)

    @property
    def is_masked(self) -> bool:
        return self.arguments["sparse_mode"] == 0 and self.arguments["atten_mask"] is not None

    def run(self) -> None:
        self.op(**self.arguments)


class _Update:
    def __init__(self, task: Task, stream: streams.Stream) -> None:
        self.task, self.stream, self.arguments = task, stream, None

    def take(self, op: OpOverload, arguments: dict) -> None:
        """The kernels hand a call over to this, instead of running it."""
        with _abandoning_on_error(self.task.graph):
            self._take(op, arguments)

    def _take(self, op: OpOverload, arguments: dict) -> None:
        alone = self.arguments is None and op is self.task.op
        require(alone, f"an update holds one call of {self.task.op}, not {op}", UpdateError)
        current = streams.current_stream() is self.stream
        require(current, "the update stream is not the current stream", UpdateError)
        require(arguments["workspace"] is not None, "an update needs a workspace", UpdateError)
        for name, now in _fixed_part(arguments).items():
            if now != (before := self.task.fixed[name]):
                raise UpdateError(f"an update changes {name} from {before} to {now}")
        self.arguments = freeze(arguments)


class ExternalEvent:
    def __init__(self) -> None:
        STATE.require_device()
        self.graph: Any = None  # the one that waits for it
        self.tasks: list[Task] = []
        self.recorded = False

    def wait(self, stream: "streams.Stream | None" = None) -> None:
        graph = _capturing(stream, "ExternalEvent.wait")
        require(self.graph is None, "each wait needs an ExternalEvent of its own", CaptureError)
        require(graph.group is None, "an event is waited for inside a task group", CaptureError)
        self.graph = graph
        graph.events.append(self)

    def reset(self, stream: "streams.Stream | None" = None) -> None:
        waited = _capturing(stream, "ExternalEvent.reset") is self.graph
        require(waited, "an ExternalEvent is reset before its wait", CaptureError)

    def record(self, stream: "streams.Stream | None" = None) -> None:
        stream = stream or streams.current_stream()
        with _abandoning_on_error(self.graph):
            require(STATE.capture is None, "an ExternalEvent is recorded in capture", CaptureError)
            require(STATE.update is None, "an event is recorded inside an update", UpdateError)
            require(self.graph, "no graph waits for this ExternalEvent", UpdateError)
            require(not self.recorded, "an event is recorded twice for one replay", UpdateError)
            _require_not_blocked(stream)
            for task in (task for task in self.tasks if task.updated_on or not task.is_masked):
                missed = "missed update: an event is recorded, but its task was not updated"
                require(task.updated_on, missed, MissedUpdateError)
                race = "race: an event is recorded on another stream than its task's update"
                require(task.updated_on is stream, race, RaceError)
            self.recorded = True
            self.graph.records += 1
            if STATE.pending:
                STATE.pending.run_if_ready()


class _Replay:
    def __init__(self, graph: "NPUGraph") -> None:
        self.graph, self.stream = graph, streams.current_stream()
        self.tick = self.stream.launch()
        self.thread = threading.get_ident()
        self._guards = contextlib.ExitStack()
        self._guards.enter_context(strict.watching(strict.HOST_READS, self._host_reads))

    def _host_reads(self, name: str, args: tuple) -> None:
        if storage_id(args[0]) in self.graph.tape.written:
            self.host_waits(f"calls {name}() on a result")

    def _lacking(self) -> str:
        total = len(self.graph.events)
        return f"{total - self.graph.records} of its {total} events"

    def host_waits(self, how: str) -> None:
        with _abandoning_on_error(self.graph):
            if self.graph.records:
                self.overtaken(f"the host {how}")
            raise DeadlockError(f"deadlock: the host {how} while a replay awaits {self._lacking()}")

    def overtaken(self, how: str) -> None:
        with _abandoning_on_error(self.graph):
            raise MissedUpdateError(f"missed update: {how} while a replay awaits {self._lacking()}")

    def close(self) -> None:
        self._guards.close()
        STATE.pending = None

    def run_if_ready(self) -> None:
        graph = self.graph
        if graph.records < len(graph.events):
            return
        self._guards.close()
        STATE.replaying = True
        try:
            graph.tape.play()
        finally:
            STATE.replaying = False
            graph.last_replay = self.stream, self.tick
            graph.forget_updates()
            self.close()
        counters.totals["replays"] += 1
        counters.publish()


@contextlib.contextmanager
def _abandoning_on_error(graph: "NPUGraph | None") -> Iterator[None]:
    """After a report the step is dropped, so that the next one is judged by itself."""
    try:
        yield
    except SimError:
        STATE.update = None
        if graph:
            graph.forget_updates()
        if replay := STATE.pending:
            replay.graph.forget_updates()
            replay.close()
        raise


def _require_not_blocked(stream: streams.Stream) -> None:
    if (replay := STATE.pending) and stream.comes_after(replay.stream, replay.tick):
        raise DeadlockError(
            "deadlock: the update stream waits for a replay that waits for its events. "
            "Use a stream of its own, and call wait_stream before replay()."
        )


def _capturing(stream: streams.Stream | None, what: str) -> "NPUGraph":
    graph = STATE.capture
    inside = graph is not None and (stream or streams.current_stream()) is graph.stream
    require(inside, f"{what} needs the stream that is being captured", CaptureError)
    return graph


class NPUGraph:
    # Each is None until the capture sets it.
    tape: Any
    stream: Any
    group: Any  # the task group that is open
    last_replay: Any  # its stream and its place there
    _pool: Any

    def __init__(self) -> None:
        STATE.require_device()
        self.reset()

    def reset(self) -> None:
        self.tape = self.stream = self.group = self.last_replay = self._pool = None
        self.events: list[ExternalEvent] = []
        self.records = 0
        self.forks: set[streams.Stream] = set()  # that have joined the capture, and not yet left it

    def pool(self) -> Any:
        return self._pool

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        stream = streams.current_stream()
        for broken, why in (
            (STATE.capture is not None, "another capture is under way"),
            (self.stream is not None, "this NPUGraph was used before"),
            (stream is streams.default_stream(), "the default stream is current"),
            (os.environ.get("TASK_QUEUE_ENABLE") == "2", "TASK_QUEUE_ENABLE is 2"),
        ):
            require(not broken, f"cannot capture: {why}", CaptureError)
        self.stream, self._pool = stream, pool or graph_pool_handle()
        self._unfinished = Tape(self._claim)
        self._recording = contextlib.ExitStack()
        self._recording.enter_context(self._unfinished.recording())
        STATE.capture = self

    def capture_end(self) -> None:
        require(STATE.capture is self, "this graph is not being captured", CaptureError)
        self.stop_recording()
        require(self.group is None, "a task group is still open", CaptureError)
        require(not self.forks, "the capture does not wait for a second stream", CaptureError)
        self.tape = self._unfinished
        counters.totals["graphs"] += 1
        counters.publish()

    def stop_recording(self) -> None:
        STATE.capture = None
        self._recording.close()

    def _claim(self, op: OpOverload, args: Any, kwargs: dict) -> Callable | None:
        if streams.current_stream() not in self.forks:
            _capturing(None, str(op))
        if self.group is None:
            return None
        self.group.capture(op, complete(op, args, kwargs))
        return self.group.run

    def forget_updates(self) -> None:
        self.records = 0
        for event in self.events:
            event.recorded = False
            for task in event.tasks:
                task.updated_on = None

    def replay(self) -> None:
        require(self.tape is not None, "replay() of a graph that was not captured", SimError)
        require(STATE.capture is None, "replay() in a capture", CaptureError)
        if STATE.pending:
            STATE.pending.overtaken("another replay starts")
        STATE.pending = replay = _Replay(self)
        replay.run_if_ready()
        if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
            if STATE.pending:
                replay.host_waits("blocks in replay() under ASCEND_LAUNCH_BLOCKING=1")
            replay.stream.synchronize()


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: Any = None,
    stream: "streams.Stream | None" = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    require(not auto_dispatch_capture, "npu-sim does not model auto_dispatch_capture", SimError)
    streams.synchronize()
    with streams.stream(stream or streams.Stream()):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        except BaseException:
            npu_graph.stop_recording()
            raise
        npu_graph.capture_end()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


def graph_task_group_begin(stream: "streams.Stream") -> None:
    graph = _capturing(stream, "graph_task_group_begin")
    require(graph.group is None, "task groups do not nest", CaptureError)
    graph.group = Task(graph, graph.events[-1] if graph.events else None)


def graph_task_group_end(stream: "streams.Stream") -> Task:
    graph = _capturing(stream, "graph_task_group_end")
    task, graph.group = graph.group, None
    require(task and task.op, "a task group ends without an operator", CaptureError)
    if task.gate:
        task.gate.tasks.append(task)
    return task


def graph_task_update_begin(stream: "streams.Stream", handle: Task) -> None:
    graph = handle.graph
    with _abandoning_on_error(graph):
        require(graph.tape is not None, "an update of a graph that was not captured", UpdateError)
        require(STATE.update is None, "task updates do not nest", UpdateError)
        _require_not_blocked(stream)
        require(stream is not graph.stream, "an update on the capture stream", UpdateError)
        require(handle.gate, "race: no event holds this task back for its update", RaceError)
        require(
            handle.gate and not handle.gate.recorded,
            "race: an update follows its event's record",
            RaceError,
        )
        if graph.last_replay and not stream.comes_after(*graph.last_replay):
            raise RaceError(
                "race: this update may overwrite a task that the previous replay has yet to run. "
                "Make the update stream wait for the replaying stream before replay()."
            )
        STATE.update = _Update(handle, stream)


def graph_task_update_end(stream: "streams.Stream") -> None:
    update, STATE.update = STATE.update, None
    with _abandoning_on_error(update and update.task.graph):
        require(update and update.stream is stream, "no update is open on this stream", UpdateError)
        require(update.arguments, "an update ends without an operator", UpdateError)
    update.task.is_renewed = True
    update.task.arguments, update.task.updated_on = update.arguments, stream
    counters.totals["task_updates"] += 1
