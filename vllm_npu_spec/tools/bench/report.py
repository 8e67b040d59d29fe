"""Turn runs into figures, and figures into a table."""

from collections.abc import Callable
from statistics import median
from typing import Any

from vllm_npu_spec.tools.bench.noise import FEWEST_TURNS, speedup_range
from vllm_npu_spec.tools.bench.turns import label
from vllm_npu_spec.tools.bench.workload import Case, Run, Sample, Workload

Row = dict[str, Any]

BUSY_HOST = 0.25  # of its CPUs, in use by others
UNSTEADY = 1.5  # plain decoding's fastest turn over its slowest

COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "label": ("way", str),
    "batch": ("batch", str),
    "context": ("context", str),
    "arrival_rate": ("requests/s", "{:g}".format),
    "tokens_per_second": ("tokens/s", "{:.2f}".format),
    "spread": ("spread", "{0[0]:.1f}-{0[1]:.1f}".format),
    "speedup": ("x {baseline}", "{:.2f}".format),
    "speedup_range": ("95% range", "{0[0]:.2f}-{0[1]:.2f}".format),
    "within_noise": ("noise", lambda within: "?" * within),
    "ttft_ms": ("TTFT ms", "{:.0f}".format),
    "ttft_p95_ms": ("p95", "{:.0f}".format),
    "ms_per_token": ("ms/token", "{:.2f}".format),
    "tokens_per_step": ("tokens/step", "{:.2f}".format),
    "acceptance": ("accepted by position", lambda rates: " ".join(f"{r:.2f}" for r in rates)),
    "replay_share": ("replayed", "{:.0%}".format),
    "step_ms": ("step ms", "{:.2f}".format),
    "host_ms": ("host ms", "{:.2f}".format),
    "floor_ms": ("floor ms", "{:.2f}".format),
    "floor_share": ("floor/step", "{:.0%}".format),
}


def case_of(row: Row) -> Case:
    return Case(row["batch"], row["context"], row["arrival_rate"])


def by_case(rows: list[Row]) -> dict[Case, list[Row]]:
    return {case: [r for r in rows if case_of(r) == case] for case in map(case_of, rows)}


def summarise(work: Workload, runs: list[Run]) -> dict[str, Any]:
    """The first run is the baseline's."""
    facts = next((run.facts for run in runs if run.facts), {})
    bandwidth = max(run.facts.get("bandwidth", 0) for run in runs) or None
    baseline = label(runs[0].way, runs[0].k)
    rows = [_row(work, run, bandwidth) for run in runs]
    rows.sort(key=lambda row: (row["context"] or 0, row["batch"], row["arrival_rate"] or 0))
    forced = (work.spec or {}).get("rejection_sample_method") == "synthetic"
    labels = {"dummy weights": work.dummy, "set acceptance": forced}
    return {
        **{name: facts.get(name) for name in ("device", "dtype", "threads")},
        "bandwidth": bandwidth,
        "synthetic": [name for name, holds in labels.items() if holds],
        "baseline": baseline,
        "rows": rows,
        "warnings": _warnings(work, rows, baseline, max(run.other_load for run in runs)),
    }


def _median_repeat(work: Workload, turns: list[Sample]) -> Sample:
    """The slower one if there are two."""
    ranked = sorted(work.by_repeat(turns), key=lambda sample: sample.speed)
    return ranked[(len(ranked) - 1) // 2]


def _row(work: Workload, run: Run, bandwidth: float | None) -> Row:
    sample, case, facts = _median_repeat(work, run.turns), run.case, run.facts
    speeds = [turn.speed for turn in run.turns if turn.tokens and turn.seconds]
    waits = sorted(wait for turn in run.turns for wait in turn.first_token_seconds)
    row: Row = {
        "way": run.way,
        "k": facts.get("k"),
        "label": label(run.way, run.k),
        "batch": case.batch,
        "context": case.context,
        "arrival_rate": case.rate,
        "tokens": sample.tokens,
        "tokens_per_second": sample.speed,
        "repeats": [repeat.speed for repeat in work.by_repeat(run.turns)],
        "spread": [min(speeds), max(speeds)],
        "ttft_ms": 1e3 * median(waits),
        **_comparison(work, run, sample),
    }
    if yields := sample.step_yields:
        row["tokens_per_step"] = sum(yields) / len(yields)
        passed = (sum(n > i + 1 for n in yields) for i in range(facts["k"]))
        row["acceptance"] = [count / len(yields) for count in passed]
    if facts:
        row["used_bytes"] = facts["used_bytes"]
    if case.rate:
        row["ttft_p95_ms"] = 1e3 * waits[int(0.95 * len(waits))]
        if later := sample.tokens - len(sample.first_token_seconds):
            row["ms_per_token"] = 1e3 * (sample.seconds - sum(sample.first_token_seconds)) / later
        return row | ({"replay_share": sample.replays / sample.steps} if sample.steps else {})
    row["ms_per_token"] = 1e3 * case.batch / sample.speed
    if not sample.steps:
        return row
    row |= {
        "step_ms": 1e3 * sample.seconds / sample.steps,
        "host_ms": 1e3 * sample.host_seconds / sample.steps,
        "launch_ms": 1e3 * sample.launch_seconds / sample.steps,
    }
    # Adaptive steps differ in what they read.
    if bandwidth and "weight_bytes" in facts and run.way != "adaptive":
        kv_bytes = facts["kv_bytes_a_token"] * sample.kv_tokens / sample.steps
        row["floor_ms"] = 1e3 * (facts["weight_bytes"] + kv_bytes) / bandwidth
        row["floor_share"] = row["floor_ms"] / row["step_ms"]
    return row


def _comparison(work: Workload, run: Run, sample: Sample) -> Row:
    if run.baseline is None:
        return {}
    speedup = sample.speed / _median_repeat(work, run.baseline).speed
    # A repeat has no new prompt, so it must not count as a new round.
    turns_of = work.by_round if work.rounds >= FEWEST_TURNS else list
    bounds = speedup_range(turns_of(run.turns), turns_of(run.baseline))
    if bounds:  # They come from all repeats, and the figure from the median one.
        bounds = min(bounds[0], speedup), max(bounds[1], speedup)
    return {
        "speedup": speedup,
        "speedup_range": bounds,
        "within_noise": bounds is None or bounds[0] <= 1 <= bounds[1],
        "took_turns": run.took_turns,
    }


def _warnings(work: Workload, rows: list[Row], baseline: str, other_load: float) -> list[str]:
    warnings = []
    if any(row.get("within_noise") for row in rows):
        warnings.append(
            f"A row with ? cannot be told from {baseline}: its range includes 1, or it had fewer "
            f"than {FEWEST_TURNS} turns. Raise --rounds."
        )
    if any("speedup" in row and work.reuses_prompts(case_of(row)) for row in rows):
        warnings.append(
            "The rounds used some prompts more than once, so on other prompts the gain may lie "
            "outside its range. Give more --prompts."
        )
    if other_load > BUSY_HOST:
        warnings.append(
            f"Other work used {other_load:.0%} of this host's CPUs. "
            "An idle host may give other figures, also outside their ranges."
        )
    steady = [row["spread"] for row in rows if row["way"] == "plain" and not row["arrival_rate"]]
    if (swing := max((fast / slow for slow, fast in steady), default=1)) > UNSTEADY:
        warnings.append(
            f"Plain decoding's speed moved {swing:.1f}-fold between turns. "
            "Unless the prompts differ much in length, this machine is noisy."
        )
    if apart := dict.fromkeys(row["label"] for row in rows if not row.get("took_turns", True)):
        warnings.append(
            f"{', '.join(apart)} did not fit beside {baseline}, and ran after it. "
            "The range leaves out any drift in the machine's speed."
        )
    return warnings


def conditions(summary: dict[str, Any]) -> str:
    parts = [summary["device"], summary["dtype"]]
    if summary["bandwidth"]:
        parts.append(f"memory read at {summary['bandwidth'] / 1e9:.1f} GB/s")
    if summary["rows"][0]["arrival_rate"]:
        parts.append("speeds are of one request, from its arrival")
    if summary["synthetic"]:
        parts.append(f"SYNTHETIC: {', '.join(summary['synthetic'])}")
    return "; ".join(filter(None, parts))


def table(summary: dict[str, Any]) -> str:
    columns = []
    for key, (title, show) in COLUMNS.items():
        cells = ["" if row.get(key) is None else show(row[key]) for row in summary["rows"]]
        if any(cells):
            cells.insert(0, title.format(baseline=summary["baseline"]))
            align = str.ljust if key in ("label", "acceptance") else str.rjust
            columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
