"""The `vllm-npu-spec` command, which hands its arguments to one of the tools."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

# Each is a package beside this file, whose `command` has `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "check": "test this host's device: versions, kernels, assumptions and graphs",
    "bench": "time a drafter against plain decoding, and say whether it pays",
    "dry-run": "count a launch line's memory, launches and bytes, with no card and no weights",
    "simulate": "run a command on npu-sim, an NPU that is simulated on the CPU",
}
PACKAGES = {"dry-run": "dry_run", "simulate": "sim"}  # where the name differs


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="vllm-npu-spec")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(words[:1]).command

    command = import_module(f"vllm_npu_spec.tools.{PACKAGES.get(name, name)}.command")
    parser = argparse.ArgumentParser(prog=f"vllm-npu-spec {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    return command.run(parser.parse_args(words[1:]))
