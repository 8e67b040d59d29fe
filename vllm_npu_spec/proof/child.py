"""A child process that answers messages, and may hang or die without harm to its parent."""

import ctypes
import faulthandler
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

PR_SET_PDEATHSIG = 1
LOG_TAIL = 6000  # bytes
POLL_SECONDS, EXIT_SECONDS = 1, 5


class Hung(Exception):
    """The child gave no answer in time, and has been ended."""


class Died(Exception):
    """Its text is the signal or the exit status."""


class Child:
    """Runs `serve`, a function of some module, on the other end of a pipe."""

    def __init__(self, serve: Callable[[Connection], None], *, keep_log: bool = False) -> None:
        """With `keep_log`, what the child prints goes to `log`, not to this process's output."""
        self._log = tempfile.TemporaryFile("a+b") if keep_log else None  # noqa: SIM115
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )
        self.pid = self._process.pid
        self.send(serve)

    def send(self, message: object) -> None:
        if self._log:
            self._log.truncate(0)
        with suppress(ConnectionError):  # `receive` says why.
            self._pipe.send(message)

    def receive(self, seconds: float = math.inf) -> Any:
        deadline = time.monotonic() + seconds
        # The pipe alone would not show a death: the child's own children may hold it open.
        while not self._pipe.poll(min(seconds, POLL_SECONDS)) and self._process.poll() is None:
            if time.monotonic() >= deadline:
                self._process.terminate()  # on which the child prints its stack
                self._wait(EXIT_SECONDS)
                raise Hung
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                return self._pipe.recv()
        self._wait(EXIT_SECONDS)
        code = self._process.returncode or 0
        raise Died(f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}")

    def log(self) -> str:
        """The end of what the child has printed since the last message."""
        assert self._log
        self._log.seek(0)
        return self._log.read()[-LOG_TAIL:].decode(errors="replace")

    def close(self, grace_seconds: float = 0) -> None:
        """The child sees its pipe close, and has that long to end by itself."""
        self._pipe.close()
        self._wait(grace_seconds)
        self._process.kill()
        self._wait(EXIT_SECONDS)
        if self._log:
            self._log.close()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver outlives signals.
            self._process.wait(seconds)


def _die_with(parent: int) -> None:
    """A rank that waits in a collective would hold its card for ever once its peer is killed."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # It died before that.
        sys.exit(1)


def _main(descriptor: int, parent: int) -> None:
    _die_with(parent)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError, KeyboardInterrupt):
        serve = pipe.recv()
        serve(pipe)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
