"""What a graph records in a dry run: its launches. The rig's graphs, events and updates stay."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._ops import OpOverload

from vllm_npu_spec.tools.dry_run.dispatch import DryDevice, Launch
from vllm_npu_spec.tools.sim import strict
from vllm_npu_spec.tools.sim.errors import CaptureError


class CountingTape:
    """Stands in for `vllm_npu_spec.tools.sim.tape.Tape`."""

    def __init__(self, device: DryDevice, claim: Callable) -> None:
        self.written: set[int] = set()
        self._device, self._claim = device, claim
        self._steps: list[tuple[Launch, Callable | None]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._device.tape = self
        try:
            with strict.watching(strict.HOST_DATA, self._refuse):
                yield
        finally:
            # The claim is the graph's method. As a cycle, it would keep the graph's pool.
            self._device.tape = None
            del self._claim

    def _refuse(self, name: str, args: tuple) -> None:
        raise CaptureError(f"{name}() in a capture: host data is not replayed")

    def add(self, launch: Launch, op: OpOverload, args: Any, kwargs: dict) -> None:
        self._steps.append((launch, self._claim(op, args, kwargs)))

    def play(self) -> None:
        """A task runs again, since its limits and its traffic follow the updated lengths."""
        device = self._device
        counted = [] if device.launches is None else device.launches
        outer, device.launches = device.launches, counted
        try:
            for launch, task in self._steps:
                if task:
                    task()
                    handle = task.__self__  # type: ignore[attr-defined]
                    renewed, handle.is_renewed = handle.is_renewed, False
                    launch = launch._replace(
                        operation=counted.pop().operation, is_task=True, updated=renewed
                    )
                counted.append(launch)
        finally:
            device.launches = outer
