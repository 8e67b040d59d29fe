"""`vllm-npu-spec check` and `vllm-npu-spec bench`."""

import argparse
from collections.abc import Sequence
from importlib import import_module

# Each is a package beside this file, whose `command` has `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "check": "test this host's device: versions, kernels, assumptions and graphs",
    "bench": "time a drafter against plain decoding, and say whether it pays",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-npu-spec")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    chosen, rest = parser.parse_known_args(argv)

    command = import_module(f"vllm_npu_spec.tools.{chosen.command}.command")
    parser = argparse.ArgumentParser(
        prog=f"vllm-npu-spec {chosen.command}", description=COMMANDS[chosen.command]
    )
    command.add_arguments(parser)
    return command.run(parser.parse_args(rest))
