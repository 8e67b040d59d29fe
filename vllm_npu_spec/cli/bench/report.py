"""Turn runs into figures, and figures into a table."""

from collections.abc import Callable
from typing import Any

from vllm_npu_spec.cli.bench.workload import Run, Workload

Row = dict[str, Any]

COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "way": ("way", str),
    "batch": ("batch", str),
    "context": ("context", str),
    "tokens_per_second": ("tokens/s", "{:.2f}".format),
    "over_plain": ("x plain", "{:.2f}".format),
    "ms_per_token": ("ms/token", "{:.2f}".format),
    "tokens_per_step": ("tokens/step", "{:.2f}".format),
    "acceptance": ("accepted by position", lambda rates: " ".join(f"{r:.2f}" for r in rates)),
    "step_ms": ("step ms", "{:.2f}".format),
    "host_ms": ("host ms", "{:.2f}".format),
    "floor_ms": ("floor ms", "{:.2f}".format),
    "floor_share": ("floor/step", "{:.0%}".format),
}


def summarise(work: Workload, runs: list[Run]) -> dict[str, Any]:
    facts = next((run.facts for run in runs if run.facts), {})
    bandwidth = max(run.facts.get("bandwidth", 0) for run in runs) or None
    rows = [_row(run, bandwidth) for run in runs]
    plain = {
        (r["batch"], r["context"]): r["tokens_per_second"] for r in rows if r["way"] == "plain"
    }
    for row in rows:
        if base := plain.get((row["batch"], row["context"])):
            row["over_plain"] = row["tokens_per_second"] / base
    forced = (work.spec or {}).get("rejection_sample_method") == "synthetic"
    labels = {"dummy weights": work.dummy, "set acceptance": forced}
    return {
        **{name: facts.get(name) for name in ("device", "dtype", "threads")},
        "bandwidth": bandwidth,
        "synthetic": [label for label, holds in labels.items() if holds],
        "rows": sorted(rows, key=lambda row: (row["context"] or 0, row["batch"])),
    }


def _row(run: Run, bandwidth: float | None) -> Row:
    """Of the median repeat; the slower one if there are two."""
    ranked = sorted(run.samples, key=lambda sample: sample.tokens / sample.seconds)
    sample, facts = ranked[(len(ranked) - 1) // 2], run.facts
    row: Row = {
        "way": run.way,
        "batch": run.batch,
        "context": run.context,
        "tokens": sample.tokens,
        "tokens_per_second": sample.tokens / sample.seconds,
        "repeats": [repeat.tokens / repeat.seconds for repeat in run.samples],
        "ms_per_token": 1e3 * sample.seconds * run.batch / sample.tokens,
    }
    if not sample.steps:
        return row
    yields = sample.step_yields
    row |= {
        "tokens_per_step": sample.tokens / len(yields),
        "acceptance": [sum(n > i + 1 for n in yields) / len(yields) for i in range(facts["k"])],
        "step_ms": 1e3 * sample.seconds / sample.steps,
        "host_ms": 1e3 * sample.host_seconds / sample.steps,
        "launch_ms": 1e3 * sample.launch_seconds / sample.steps,
        "used_bytes": facts["used_bytes"],
    }
    if bandwidth and run.way != "adaptive":  # Its steps differ in what they read.
        kv_bytes = facts["kv_bytes_a_token"] * sample.kv_tokens / sample.steps
        row["floor_ms"] = 1e3 * (facts["weight_bytes"] + kv_bytes) / bandwidth
        row["floor_share"] = row["floor_ms"] / row["step_ms"]
    return row


def conditions(summary: dict[str, Any]) -> str:
    parts = [summary["device"], summary["dtype"]]
    if summary["bandwidth"]:
        parts.append(f"memory read at {summary['bandwidth'] / 1e9:.1f} GB/s")
    if summary["synthetic"]:
        parts.append(f"SYNTHETIC: {', '.join(summary['synthetic'])}")
    return "; ".join(filter(None, parts))


def table(rows: list[Row]) -> str:
    columns = []
    for key, (title, show) in COLUMNS.items():
        cells = ["" if row.get(key) is None else show(row[key]) for row in rows]
        if any(cells):
            width = max(map(len, [title, *cells]))
            align = str.ljust if key in ("way", "acceptance") else str.rjust
            columns.append([align(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
