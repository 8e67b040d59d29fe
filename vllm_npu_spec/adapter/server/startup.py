"""When `vllm serve` cannot start, end its log with the reason.

vLLM leaves the reason inside a pydantic error, or far above in the log of another process. Only the
printing of an uncaught error changes, and only on the command line.
"""

import atexit
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import uuid
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from json import JSONDecodeError
from pathlib import Path
from types import TracebackType

from pydantic import ValidationError
from pydantic_core import ErrorDetails

NOTE = "NPU_SPEC_FAILURE_NOTE"  # the variable that names the file for a child process's reason
CHILD_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
RELAYED = re.compile(r"Worker failed with error '(.*)', please check the stack trace", re.DOTALL)
EXIT_SECONDS = 10


def prepare_server(parser: ArgumentParser) -> None:
    """Add the plugin's middleware to a server's parser, and explain a `vllm serve` that fails."""
    if (middleware := parser.get_default("middleware")) is None:
        return
    parser.set_defaults(middleware=[*middleware, f"{__package__}.middleware.Middleware"])
    program = Path(sys.argv[0])
    is_vllm = program.name == "vllm" or program.parts[-4:-1] == ("vllm", "entrypoints", "cli")
    if is_vllm and sys.argv[1:2] == ["serve"] and not isinstance(sys.excepthook, _Explainer):
        sys.excepthook = _Explainer()


def stop_explaining() -> None:
    """The server has started."""
    if isinstance(sys.excepthook, _Explainer):
        sys.excepthook = sys.excepthook.usual_hook


def note_failures() -> None:
    """In the engine's and the workers' processes, where vLLM catches the error and logs it."""
    if NOTE in os.environ:
        for name in CHILD_LOGGERS:  # A handler would be lost when vLLM configures its logging.
            logging.getLogger(name).addFilter(_note)


def _note(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if error and "failed to start" in str(record.msg):
        # The first process to fail has the cause; the others only follow it.
        with suppress(OSError), open(os.environ[NOTE], "x", encoding="utf-8") as note:
            relayed = RELAYED.match(str(error))
            note.write(relayed[1] if relayed else _reason(error) or str(error) or repr(error))
    return True


class _Explainer:
    def __init__(self) -> None:
        self.usual_hook = sys.excepthook
        self._note = Path(tempfile.gettempdir(), f"npu-spec-{uuid.uuid4().hex}")
        os.environ[NOTE] = str(self._note)
        atexit.register(self._at_exit)

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        reason = self._take_note() if "initialization failed" in str(error) else _reason(error)
        if reason is None or logging.getLogger("vllm").isEnabledFor(logging.DEBUG):
            self.usual_hook(kind, error, trace)
        if reason is not None:
            _say_last(reason)

    def _at_exit(self) -> None:
        # A headless node outlives its engine's failure, and would exit with 0.
        if (reason := self._take_note()) and "--headless" in sys.argv:
            _say_last(reason)
            os._exit(1)

    def _take_note(self) -> str | None:
        with suppress(OSError):
            reason = self._note.read_text(encoding="utf-8")
            self._note.unlink()
            return reason
        return None


def _say_last(reason: str) -> None:
    """Other processes write to the same log until they end."""
    children = multiprocessing.active_children()
    for child in children:
        child.terminate()
    for child in children:
        child.join(EXIT_SECONDS)
    sys.stdout.flush()
    print(f"Cannot start: {reason}", file=sys.stderr, flush=True)


def _reason(error: BaseException) -> str | None:
    """None where Python's own traceback ends in the reason."""
    if isinstance(error, ValidationError):
        return " ".join(_sentence(error.title, each) for each in error.errors())
    *_, root = _causes(error)
    if root is not error and isinstance(root, JSONDecodeError | UnicodeDecodeError):
        return f"{error} ({root}). Save it as JSON in UTF-8, without a byte-order mark."
    return None


def _sentence(config: str, details: ErrorDetails) -> str:
    key = ".".join(map(str, details["loc"]))
    if isinstance(raised := details.get("ctx", {}).get("error"), Exception):
        return _reason(raised) or str(raised) or repr(raised)
    if details["type"] == "unexpected_keyword_argument":
        return f"This vLLM's {config} has no key {key!r}. Remove it, or correct its spelling."
    return f"{config} cannot take {key}={details['input']!r}. {details['msg']}."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
