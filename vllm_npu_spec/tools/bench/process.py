"""A contender in a process of its own, which stays loaded between its turns."""

import os
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from vllm_npu_spec.proof.child import Child, Died
from vllm_npu_spec.tools.bench.workload import BenchError, Case, Contender, Prompts, Sample

EXIT_SECONDS = 30
# A container's memory limit, under cgroup v2 and v1.
LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Crashed(BenchError):
    """Not a refused setting, so it may work with the device to itself."""


class Subprocess(Contender):
    def __init__(self, make: Callable[[], Contender]) -> None:
        self.child, self.make = Child(_serve), make

    def prepare(self, cases: list[Case]) -> dict[Case, dict[str, Any]]:
        self._call(self.make)
        return self._call(("prepare", cases))

    def take_turn(self, case: Case, prompts: Prompts) -> Sample:
        return self._call(("take_turn", case, prompts))

    def close(self) -> None:
        self.child.close(EXIT_SECONDS)

    def _call(self, message: Any) -> Any:
        self.child.send(message)
        try:
            reply = self.child.receive()
        except Died as cause:
            reply = Crashed(f"The engine's process died with {cause}, perhaps for lack of memory.")
        if isinstance(reply, BenchError):
            raise reply
        return reply


def _serve(pipe: Connection) -> None:
    """Build the contender, and call its methods until the pipe closes."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The bench steps the engine itself.
    try:
        with closing(pipe.recv()()) as contender:
            pipe.send(None)
            with suppress(EOFError):
                while True:
                    method, *args = pipe.recv()
                    pipe.send(getattr(contender, method)(*args))
    except Exception as error:
        pipe.send(_explained(error))


def _explained(error: Exception) -> BenchError:
    if isinstance(error, BenchError):
        return error
    if isinstance(error, ValueError | TypeError):  # how vLLM and the plugin refuse a setting
        return (Crashed if "memory" in str(error).lower() else BenchError)(str(error))
    return Crashed("The engine failed.\n" + "".join(traceback.format_exception(error)).rstrip())


def host_has_room(loaded: list[Subprocess]) -> bool:
    """For one more, at twice the size of the largest, since loading takes more than running.

    A card refuses what it cannot hold, but a host that runs out kills a process of its choice.
    """
    sizes = [_resident_bytes(contender.child.pid) for contender in loaded]
    free = psutil.virtual_memory().available
    for path in LIMIT_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(Path(path).read_text()) - sum(sizes))
    return not sizes or free > 2 * max(sizes)


def _resident_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
    return 0
