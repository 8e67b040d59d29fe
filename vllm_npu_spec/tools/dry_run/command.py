"""`vllm-npu-spec dry-run [OPTION...] vllm serve MODEL [FLAG...]` prints a report or a failure."""

import argparse
import json
import os
import sys
import traceback

from vllm_npu_spec.tools import sim
from vllm_npu_spec.tools.dry_run import VARIABLES
from vllm_npu_spec.tools.dry_run.options import add_arguments
from vllm_npu_spec.tools.dry_run.text import as_text, comparison_as_text
from vllm_npu_spec.tools.sim import loader
from vllm_npu_spec.tools.sim.install import SetupError

__all__ = ["add_arguments", "run"]


def run(options: argparse.Namespace) -> int:
    if options.cards and options.line and options.line[0] != "vllm":
        options.line[:0] = "vllm", "serve"
    if options.k and options.acceptance is None:
        options.refuse("--k needs --acceptance, the share of drafts that stand")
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
    from vllm_npu_spec.tools.dry_run import checkpoint, comparing, engine, misfit

    compares = options.k or options.cards
    options.chip = options.chip or ("A2" if compares else None)
    try:
        report = comparing.compare(options) if compares else engine.dry_run(options)
    except Exception as error:
        if misfit.is_about_memory(error):
            print(f"The line does not fit. {misfit.explain(options)}", file=sys.stderr)
            return 1
        if not isinstance(error, ValueError):  # A refusal names its cause.
            traceback.print_exc()
        print(f"The dry run failed: {checkpoint.first_sentence(error)}", file=sys.stderr)
        return 1
    print(comparison_as_text(report) if compares else as_text(report))
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    return int(bool(compares) and "misfit" in report["rows"][0])
