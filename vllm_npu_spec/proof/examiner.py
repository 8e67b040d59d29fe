"""Try one way. A bad kernel can take its process down, so that happens in a child."""

import json
import os
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops.ways import ANY_SIZE, Ways
from vllm_npu_spec.proof.child import Child, Died, Hung
from vllm_npu_spec.proof.errors import NotApplicable

START_SECONDS = 300  # for a child's imports
PROVED_SIZES = 1, 5  # segments
# Its collectives are those of every tensor-parallel layer, which `check` tries.
ONLY_TIMED = ("travel", "gather")


class Question(NamedTuple):
    work: str
    way: str
    cases: list[tuple[dict[str, Any], int]]  # sizes, and their calls in a step
    others: Ways  # the ways of the works that came before
    dtype: torch.dtype
    rows: int
    timed_sizes: tuple[int, ...]


class Verdict(NamedTuple):
    """Of one way. For each timed size it has a step's seconds, or None if it cannot run there."""

    fault: str | None = None
    device: list[float | None] = []  # noqa: RUF012
    host: list[float | None] = []  # noqa: RUF012
    is_passing: bool = False  # The fault may be gone at the next start.


def examine(question: Question, progress: Any = lambda: None) -> Verdict:
    """In this process, which has opened its device."""
    from vllm_npu_spec.proof.trials import Load, trial_of

    device, (work, way, cases, others, dtype, rows, timed_sizes) = get_device(), question
    device.kernels.ways = Ways(others | {work: [(ANY_SIZE, way)]})
    if device.binding.holds_values and (work, way) != ONLY_TIMED:
        for (sizes, _), segments in ((case, n) for case in cases for n in PROVED_SIZES):
            torch.manual_seed(0)
            try:
                trial_of(work, Load(dtype, segments, rows), sizes).judge(dtype)
            except NotApplicable:
                if segments == PROVED_SIZES[0]:
                    raise
            progress()

    stopwatch, verdict = resolve_name(device.binding.stopwatch), Verdict(None, [], [])
    for segments in timed_sizes:
        load = Load(
            device.dtypes[0] if dtype in device.binding.more_dtypes else dtype, segments, rows, True
        )
        try:
            parts = [(stopwatch(partial(trial_of, work, load, sizes)), n) for sizes, n in cases]
        except NotApplicable:
            parts = []
        verdict.device.append(sum(timing.device * n for timing, n in parts) if parts else None)
        verdict.host.append(sum(timing.host * n for timing, n in parts) if parts else None)
        progress()
    return verdict


def _serve(pipe: Connection) -> None:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    get_device().open(pipe.recv())
    pipe.send(None)
    while True:
        message = pipe.recv()
        try:
            if isinstance(message, Question):
                with torch.inference_mode():
                    pipe.send(examine(message, lambda: pipe.send(None)))
            else:
                if torch.distributed.is_initialized():
                    torch.distributed.destroy_process_group()
                backend = get_device().binding.dist_backend
                torch.distributed.init_process_group(backend, **json.loads(message))
                pipe.send(Verdict())
        except Exception as error:
            lines = str(error).strip().splitlines() or [type(error).__name__]
            what = "is wrong" if isinstance(error, AssertionError) else "fails"
            pipe.send(Verdict(f"{what}: {lines[0]}", is_passing=_is_out_of_memory(error)))


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError)


class Examiner:
    """After any fault the card may be in a state that fails the rest, so a new child takes over."""

    def __init__(self, card: int, seconds: float) -> None:
        self.card, self.seconds = card, seconds
        self._child: Child | None = None

    def ask(self, question: Question, group: dict[str, Any] | None = None) -> Verdict:
        """With the arguments of a process `group`, the children of all ranks join it first."""
        child = self._child = self._child or self._start()
        verdict = self._answer(child, json.dumps(group), START_SECONDS) if group else Verdict()
        if not verdict.fault:
            verdict = self._answer(child, question, self.seconds)
        if verdict.fault:
            self.close()
        return verdict

    def _answer(self, child: Child, message: object, seconds: float) -> Verdict:
        child.send(message)
        try:
            while (answer := child.receive(seconds)) is None:
                pass
        except Hung:
            return Verdict(f"hangs: no answer in {seconds:g} s")
        except Died as cause:
            return Verdict(f"crashes: its process ended with {cause}")
        return answer

    def _start(self) -> Child:
        child = Child(_serve, keep_log=True)
        child.send(self.card)
        try:
            child.receive(START_SECONDS)
        except (Hung, Died):
            raise RuntimeError(
                f"A second process cannot open card {self.card} to prove its kernels. If the card "
                "admits only one, start with NPU_SPEC_PROOF_SECONDS=0. The process printed:\n"
                f"{child.log()}"
            ) from None
        return child

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None
