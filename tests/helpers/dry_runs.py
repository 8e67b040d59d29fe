"""Launch lines out of the docs, and their dry runs. Only for a process on the dry device."""

import argparse
import os
import re
import subprocess

from tests.helpers.processes import ROOT
from vllm_npu_spec.tools.dry_run.engine import dry_run
from vllm_npu_spec.tools.dry_run.options import add_arguments

MODELS = ROOT / "examples" / "dry-run"
QWEN = ["vllm", "serve", str(MODELS / "Qwen3-32B")]


def run(options, line):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return dry_run(parser.parse_args([*options.split(), *line]))


def launches_of(step, operator):
    return sum(row["launches"] for row in step["by_operator"] if row["operator"] == operator)


def commands_in(page, program):
    """The words of each call of a program in the page's first block, as bash expands them."""
    block = re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1]
    stand_in = program + r"""() { printf '%s\0' "$@"; printf '\n'; }"""
    hosts = {"HEAD": "127.0.0.1", "SELF": "127.0.0.1", "NIC": "lo", "PATH": os.environ["PATH"]}
    output = subprocess.check_output(["bash", "-euc", f"{stand_in}\n{block}"], env=hosts, text=True)
    return [line.split("\0")[:-1] for line in output.splitlines()]
