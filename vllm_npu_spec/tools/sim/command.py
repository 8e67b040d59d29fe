"""`vllm-npu-spec simulate COMMAND...` replaces this process with the command, under npu-sim."""

import argparse
import os
import signal
import sys

from vllm_npu_spec.tools.sim import environment
from vllm_npu_spec.tools.sim.install import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s COMMAND [ARGUMENT...]"
    parser.add_argument("line", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    line = args.line[1:] if args.line[:1] == ["--"] else args.line
    if not line or not line[0]:
        args.refuse("give a command to run, such as `vllm serve MODEL`")
    try:
        variables = os.environ | environment()
    except SetupError as error:
        sys.exit(str(error))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a command would inherit.
    try:
        os.execvpe(line[0], line, variables)
    except OSError as error:
        sys.exit(f"npu-sim cannot run {line[0]}: {error.strerror}")
