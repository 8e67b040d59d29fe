"""`vllm-npu-spec dry-run [OPTION...] vllm serve MODEL [FLAG...]` prints a report or a failure."""

import argparse
import json
import os
import sys
import traceback

from vllm_npu_spec.tools import sim
from vllm_npu_spec.tools.dry_run import VARIABLES
from vllm_npu_spec.tools.dry_run.options import UsageError, add_arguments
from vllm_npu_spec.tools.dry_run.text import as_text
from vllm_npu_spec.tools.sim import loader
from vllm_npu_spec.tools.sim.errors import OutOfMemoryError
from vllm_npu_spec.tools.sim.install import SetupError

__all__ = ["add_arguments", "run"]


def run(options: argparse.Namespace) -> int:
    if options.line[:2] != ["vllm", "serve"]:
        options.refuse("give a line that starts with `vllm serve`, after the options")
    if options.json and not options.json.parent.is_dir():
        options.refuse(f"--json: the folder {options.json.parent} does not exist")
    try:
        os.environ.update(sim.environment() | VARIABLES)
    except SetupError as error:
        sys.exit(str(error))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    loader.start()
    # Only now: torch and vLLM read those variables when they are imported.
    from vllm_npu_spec.tools.dry_run.engine import dry_run

    try:
        report = dry_run(options)
    except Exception as error:
        if not isinstance(error, UsageError):
            traceback.print_exc()
        print(f"The dry run failed: {error}", file=sys.stderr)
        if isinstance(error, OutOfMemoryError):
            print("Raise --card-gib or the parallel sizes, or lower the batch.", file=sys.stderr)
        return 1
    print(as_text(report))
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0
