"""Run probes in a child process, and go on in a fresh one after a hang or a crash."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from vllm_npu_spec.tools.check.catalogue import Probe

SLOW_SECONDS = 180.0
LOG_TAIL = 6000  # bytes
SOUND = ("pass", "n/a")


@dataclass(frozen=True)
class Result:
    name: str
    claim: str
    status: Literal["pass", "fail", "hang", "crash", "skip", "n/a"]
    detail: str
    way_out: str = ""
    seconds: float = 0.0
    log: str = ""  # what the child printed during a probe that did not pass


class Child:
    """Answers each probe's name, sent on its standard input, with one line of JSON."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        answers, writer = os.pipe()
        self._answers = os.fdopen(answers)
        command = [sys.executable, "-P", "-u", "-m", "vllm_npu_spec.tools.check.child"]
        self._process = subprocess.Popen(
            [*command, str(writer), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writer],
            bufsize=0,
        )
        os.close(writer)

    def ask(self, probe: Probe, seconds: float) -> dict[str, Any]:
        self.send(probe.group, probe.name)
        return self.receive(seconds)

    def send(self, group: str, name: str, *arguments: str) -> None:
        assert self._process.stdin
        self._log.truncate(0)
        with suppress(BrokenPipeError):
            self._process.stdin.write(" ".join([group, name, *arguments]).encode() + b"\n")

    def receive(self, seconds: float) -> dict[str, Any]:
        if not select.select([self._answers], [], [], seconds)[0]:
            self._end(signal.SIGTERM)  # on which the child prints its stack
            return {"status": "hang", "detail": f"No answer in {seconds:g} s (see --timeout)."}
        if line := self._answers.readline():
            return json.loads(line)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        return {"status": "crash", "detail": f"The process ended with {cause}."}

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()[-LOG_TAIL:].decode(errors="replace")

    def close(self) -> None:
        self._end(signal.SIGKILL)
        for file in (self._process.stdin, self._answers, self._log):
            assert file
            file.close()

    def _end(self, how: signal.Signals) -> None:
        self._process.send_signal(how)
        with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver outlives signals.
            self._process.wait(3)


def run_probes(probes: Sequence[Probe], timeout: float, facts: dict[str, str]) -> Iterator[Result]:
    """Adds to `facts` what the probes learn of the host."""
    child: Child | None = None
    lost: set[str] = set()
    set_up: list[Probe] = []  # what a fresh child has to repeat
    try:
        for probe in probes:
            if causes := [name for name in probe.needs if name in lost]:
                yield Result(probe.name, probe.claim, "skip", f"needs {causes[0]}")
                continue
            started = time.monotonic()
            answer: dict[str, Any] = {"status": "pass"}
            if child is None:
                child = Child()
                for step in set_up:  # The imports must not count against a kernel's deadline.
                    if answer["status"] == "pass":
                        answer = child.ask(step, max(timeout, SLOW_SECONDS))
            if answer["status"] == "pass":
                answer = child.ask(probe, max(timeout, SLOW_SECONDS) if probe.is_slow else timeout)
            facts.update(answer.pop("facts", {}))
            passed, seconds = answer["status"] in SOUND, round(time.monotonic() - started, 2)
            way_out, log = ("", "") if passed else (probe.way_out, child.log())
            yield Result(
                probe.name, probe.claim, answer["status"], answer["detail"], way_out, seconds, log
            )
            if answer["status"] in ("hang", "crash"):
                lost.add(probe.name)
            if not answer.get("usable"):
                child.close()
                child = None
            if probe.group == "install":
                if not passed:
                    return
                set_up.append(probe)
    finally:
        if child:
            child.close()
