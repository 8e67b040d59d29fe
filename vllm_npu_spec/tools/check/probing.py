"""Run probes in a child process, and go on in a fresh one after a hang or a crash."""

import json
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Literal

from vllm_npu_spec.proof.child import Child, Died, Hung
from vllm_npu_spec.proof.errors import NotApplicable
from vllm_npu_spec.tools.check.catalogue import Probe
from vllm_npu_spec.tools.check.probes import install

SLOW_SECONDS = 180.0
SOUND = ("pass", "n/a")
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # One process, so that one signal ends everything.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    install.AUTOLOAD: "0",
}


@dataclass(frozen=True)
class Result:
    name: str
    claim: str
    status: Literal["pass", "fail", "hang", "crash", "skip", "n/a"]
    detail: str
    way_out: str = ""
    seconds: float = 0.0
    log: str = ""  # what the child printed during a probe that did not pass


class Prober(Child):
    """Is sent a probe's group, name and arguments, and answers with its status and detail."""

    def __init__(self) -> None:
        super().__init__(_serve, keep_log=True)

    def ask(self, probe: Probe, seconds: float) -> dict[str, Any]:
        self.send((probe.group, probe.name))
        return self.answer(seconds)

    def answer(self, seconds: float) -> dict[str, Any]:
        try:
            return json.loads(self.receive(seconds))
        except Hung:
            return {"status": "hang", "detail": f"No answer in {seconds:g} s (see --timeout)."}
        except Died as cause:
            return {"status": "crash", "detail": f"The process ended with {cause}."}


def _serve(pipe: Connection) -> None:
    """Answers are JSON, since a pickled version of torch would make the parent import it."""
    os.environ.update(ENVIRONMENT)
    while True:
        pipe.send(json.dumps(_run(*pipe.recv()) | {"facts": install.facts}))


def _function(group: str, name: str) -> Callable[..., str]:
    if group != "install":
        from vllm_npu_spec.tools.check.probes import trials

        if name in trials.PROBES:
            return partial(trials.run, name)
    return getattr(import_module(f"vllm_npu_spec.tools.check.probes.{group}"), name)


def _run(group: str, name: str, *arguments: str) -> dict[str, Any]:
    try:
        return {"status": "pass", "detail": _function(group, name)(*arguments), "usable": True}
    except NotApplicable as reason:
        return {"status": "n/a", "detail": str(reason), "usable": True}
    except Exception as error:
        traceback.print_exc()
        detail = str(error).strip() or type(error).__name__
        # After anything but a wrong result, the device may be left in a state that fails the rest.
        return {"status": "fail", "detail": detail, "usable": isinstance(error, AssertionError)}


def run_probes(probes: Sequence[Probe], timeout: float, facts: dict[str, str]) -> Iterator[Result]:
    """Adds to `facts` what the probes learn of the host."""
    child: Prober | None = None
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
                child = Prober()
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
