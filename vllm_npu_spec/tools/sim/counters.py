"""This process's counts, and their copy under NPU_SIM_STATS_DIR."""

import atexit
import json
import os
import threading
from collections import Counter
from pathlib import Path

from vllm_npu_spec.tools.sim.state import STATE

calls: Counter[str] = Counter()
totals = {"graphs": 0, "replays": 0, "task_updates": 0, "aten_ops_checked": 0}


def stats() -> dict:
    """`calls` maps an operator's name to its runs, eager and replayed, over all its overloads."""
    return {"calls": dict(calls), **totals}


def publish() -> None:
    if folder := os.environ.get("NPU_SIM_STATS_DIR"):
        partial = Path(folder, f"{os.getpid()}-{threading.get_ident()}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(stats() | {"card": STATE.device}))
        partial.replace(Path(folder, f"{os.getpid()}.json"))


def start() -> None:
    publish()
    atexit.register(publish)
