"""Should this drafter be deployed, and with which K?"""

import json
import math
import shlex
from typing import Any

from vllm_npu_spec.tools.bench.engine import SETTINGS, additional_config, speculative_config
from vllm_npu_spec.tools.bench.report import Row, by_case
from vllm_npu_spec.tools.bench.workload import Case, Workload

DEPLOYED_WAYS = ("replay", *SETTINGS)  # The eager ways only show what the graph gains.

Verdict = dict[str, Any]


def verdicts(work: Workload, summary: dict[str, Any]) -> list[Verdict]:
    """One for all cases if one setting wins in each of them, or else one for each case."""
    cases = by_case([row for row in summary["rows"] if row["way"] in DEPLOYED_WAYS])
    if not cases or summary["baseline"] != "plain":
        return []
    if summary["synthetic"] or None not in work.prompts:
        return [_break_even(case, rows) for case, rows in cases.items()]
    winners = [{row["label"]: row for row in rows if _wins(row)} for rows in cases.values()]
    if always := [name for name in winners[0] if all(name in won for won in winners)]:
        best = max(always, key=lambda name: math.prod(won[name]["speedup"] for won in winners))
        chosen = {case: won[best] for case, won in zip(cases, winners, strict=True)}
        return [_speculate(work, chosen, cases)]
    return [
        _speculate(work, {case: max(won.values(), key=lambda row: row["speedup"])}, cases)
        if won
        else _do_not(case, rows)
        for (case, rows), won in zip(cases.items(), winners, strict=True)
    ]


def _wins(row: Row) -> bool:
    return row["speedup"] > 1 and not row["within_noise"]


def _figure(row: Row) -> str:
    bounds = row["speedup_range"]
    spread = f"{bounds[0]:.2f} to {bounds[1]:.2f}" if bounds else "too few turns for a range"
    return f"{row['speedup']:.2f}x plain ({spread})"


def _verdict(cases: list[Case], speculate: bool | None, text: str, flags: str = "") -> Verdict:
    return {"cases": list(map(str, cases)), "speculate": speculate, "flags": flags, "text": text}


def _speculate(work: Workload, chosen: dict[Case, Row], cases: dict[Case, list[Row]]) -> Verdict:
    best = next(iter(chosen.values()))
    options = {"--speculative-config": speculative_config(work, best["k"])}
    if best["way"] in SETTINGS:
        options["--additional-config"] = additional_config(work, best["way"])
    flags = " ".join(f"{flag} {shlex.quote(json.dumps(value))}" for flag, value in options.items())
    gains = "; ".join(f"{_figure(row)} at {case}" for case, row in chosen.items())
    text = f"speculate with K={best['k']}: {gains}."
    close = [
        {row["label"] for row in cases[case] if row["speedup"] >= winner["speedup_range"][0]}
        for case, winner in chosen.items()
    ]
    if rivals := sorted(set.intersection(*close) - {best["label"]}):
        text += f" Within its range too: {', '.join(rivals)}."
    return _verdict(list(chosen), True, text, flags)


def _do_not(case: Case, rows: list[Row]) -> Verdict:
    best = max(rows, key=lambda row: row["speedup"])
    if any(row["within_noise"] for row in rows):
        reason = "no gain can be told from noise, though more --rounds may show one"
    else:
        reason = "it is slower"
    text = f"do not speculate at {case}: {reason}. The best was K={best['k']}, at {_figure(best)}."
    return _verdict([case], False, text)


def _break_even(case: Case, rows: list[Row]) -> Verdict:
    """Without real weights, drafts and prompts, only the cost of a step is known."""
    text = f"none for {case}, since acceptance here says nothing of real text."
    if needs := [
        f"{row['tokens_per_step'] / row['speedup']:.2f} tokens a step at K={row['k']}"
        for row in rows
        if row["way"] == "replay" and not case.rate
    ]:
        text += f" A drafter of this cost breaks even at about {', '.join(needs)}."
    return _verdict([case], None, text)


def show(verdict: Verdict) -> str:
    flags = f"\n    {verdict['flags']}" if verdict["flags"] else ""
    return f"Verdict: {verdict['text']}{flags}"
