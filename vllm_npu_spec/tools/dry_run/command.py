"""Runs the dry run for the command line, and prints its report or its failure."""

import json
import sys
import traceback

from vllm_npu_spec.tools.dry_run.engine import dry_run
from vllm_npu_spec.tools.dry_run.options import UsageError
from vllm_npu_spec.tools.dry_run.text import as_text
from vllm_npu_spec.tools.sim.errors import OutOfMemoryError


def main(options) -> int:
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
