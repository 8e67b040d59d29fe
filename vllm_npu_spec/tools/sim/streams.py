"""Streams and events, as an order between replays.

CPU work is done as soon as it can be, so a race would never show by itself. Each stream instead
carries a clock: for every stream, the last replay on it that is known to come earlier. The host
has one too, which only the synchronising calls of `torch.npu` advance.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from vllm_npu_spec.tools.sim.errors import CaptureError, SimError, require
from vllm_npu_spec.tools.sim.state import STATE

Clock = dict["Stream", int]

_host: Clock = {}
_launched: Clock = {}
_thread = threading.local()


def _merge(clock: Clock, other: Clock) -> None:
    for stream, tick in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), tick)


def _unfinished(clock: Clock) -> bool:
    replay = STATE.pending
    return replay is not None and clock.get(replay.stream, 0) >= replay.tick


def _host_waits(clock: Clock) -> None:
    STATE.require_device()
    require(not is_current_stream_capturing(), "the host synchronises in a capture", CaptureError)
    replay = STATE.pending
    # Another thread may wait: the one that replays goes on to record the events.
    if replay and replay.thread == threading.get_ident() and _unfinished(clock):
        replay.host_waits("synchronises")
    while _unfinished(clock):
        time.sleep(0.001)
    _merge(_host, clock)


class Stream:
    def __init__(self, device: object = None, priority: int = 0, **kwargs: Any) -> None:
        STATE.require_device()
        self.device = torch.device("cpu")
        self.clock: Clock = {}

    def launch(self) -> int:
        """Queues a replay and returns its place in this stream."""
        self.clock[self] = _launched[self] = _launched.get(self, 0) + 1
        return self.clock[self]

    def comes_after(self, stream: "Stream", tick: int) -> bool:
        return max(self.clock.get(stream, 0), _host.get(stream, 0)) >= tick

    def wait_stream(self, stream: "Stream") -> None:
        _merge(self.clock, stream.clock)
        if (graph := STATE.capture) and stream is graph.stream:
            graph.forks.add(self)
        elif graph and self is graph.stream:
            graph.forks.discard(stream)

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        _host_waits(self.clock)


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._clock: Clock = {}
        self._time = 0.0
        self._timed = enable_timing

    def record(self, stream: "Stream | None" = None) -> None:
        self._clock = dict((stream or current_stream()).clock)
        self._time = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        _merge((stream or current_stream()).clock, self._clock)

    def query(self) -> bool:
        if _unfinished(self._clock):
            return False
        _host_waits(self._clock)
        return True

    def synchronize(self) -> None:
        _host_waits(self._clock)

    def elapsed_time(self, end_event: "Event") -> float:
        timed = all(event._timed and event._time for event in (self, end_event))
        require(timed, "elapsed_time needs two recorded events with enable_timing", SimError)
        return (end_event._time - self._time) * 1000


_default: list[Stream] = []


def default_stream(device: object = None) -> Stream:
    if not _default:
        _default.append(Stream())
    return _default[0]


def current_stream(device: object = None) -> Stream:
    return getattr(_thread, "stream", None) or default_stream()


def set_stream(stream: "Stream") -> None:
    _thread.stream = stream


@contextlib.contextmanager
def stream(stream: "Stream") -> Iterator[None]:
    previous = current_stream()
    set_stream(stream or previous)
    try:
        yield
    finally:
        set_stream(previous)


def is_current_stream_capturing() -> bool:
    return STATE.capture is not None and STATE.capture.stream is current_stream()


def synchronize(device: object = None) -> None:
    require(STATE.capture is None, "the host synchronises in a capture", CaptureError)
    _host_waits(_launched)
