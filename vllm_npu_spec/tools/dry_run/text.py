"""The report for a reader. `--json` has the rows that this leaves out."""

from collections.abc import Iterable

GIB, MIB = 1 << 30, 1 << 20
_OPERATORS = 12  # by bytes, and as many by launches


def as_text(report: dict) -> str:
    head = [
        f"Dry run of: {report['line']}",
        f"Rank 0 of {report['ranks']}, {report['layers']} layers, {report['graphs']} graphs; "
        f"{report['batch']} requests with prompts of {report['context']} tokens.",
        *report["notes"],
        "Ways: " + "; ".join(f"{work} {way}" for work, way in report["ways"].items()),
    ]
    steps = [_step(name, report[name]) for name in ("prefill", "decode")]
    sections = head, _memory(report["memory"]), *steps, _estimate(report["decode"])
    return "\n\n".join(map("\n".join, sections))


def _estimate(step: dict) -> list[str]:
    def row(label: str, values: Iterable[float]) -> str:
        return f"  {label:<24}" + "".join(f"{value:9.2f}" for value in values)

    chips = list(step["estimate"].values())
    lines = [f"{'Estimated decode step, ms':<26}" + "".join(f"{x:>9}" for x in step["estimate"])]
    for key in (key for key in ("step_ms", "token_ms", "host_ms", "device_ms") if key in chips[0]):
        lines.append(row(key.removesuffix("_ms"), (chip[key] for chip in chips)))
    for key in "by_part", "by_kind":
        lines.append(f"  device, {key.replace('_', ' ')}")
        lines += [row(f"  {name}", (chip[key][name] for chip in chips)) for name in chips[0][key]]
    return [*lines, f"  A steady step has {step['mean_task_updates']:.1f} task updates on average."]


def comparison_as_text(comparison: dict) -> str:
    lines = [f"Estimates for Atlas {comparison['chip']}, fastest first: nothing ran on an NPU.", ""]
    if comparison["layers"]:
        lines.insert(1, f"They cover only the first {comparison['layers']} layers (--layers).")
    if comparison["acceptance"] is None:
        lines.insert(1, "With --acceptance, they include the time per token.")
    lines.append("  step ms  ms/token  cache tokens  setting")
    for row in comparison["rows"]:
        setting = " ".join(filter(None, [row["k"] and f"K={row['k']}", row["flags"]]))
        if "misfit" in row:
            lines.append(f"{'does not start':>33}  {setting}: {row['misfit']}")
        else:
            token = f"{row['token_ms']:10.2f}" if "token_ms" in row else " " * 10
            lines.append(f"{row['step_ms']:9.2f}{token}{row['cache_tokens']:14,}  {setting}")
    best = comparison["rows"][0]
    return "\n".join(lines + ["", best["line"]] * ("misfit" not in best))


def _memory(memory: dict) -> list[str]:
    rows = {
        **memory["split"],
        "left for activations": memory["allowed"] - sum(memory["split"].values()),
        "the engine's share": memory["allowed"],
        "the card": memory["card"],
        **{f"peak in {stage}": size for stage, size in memory["peaks"].items()},
    }
    return [
        f"Memory in GiB, with a KV cache of {memory['cache_tokens']:,} tokens",
        *(f"  {name:<24}{size / GIB:8.2f}" for name, size in rows.items()),
    ]


def _step(name: str, step: dict) -> list[str]:
    weights, kv = step["floor"]["weights"], step["floor"]["kv"]
    state, floor = step["floor"].get("state", 0), sum(step["floor"].values())
    operators = step["by_operator"]
    busiest = sorted(operators, key=lambda row: -row["launches"])[:_OPERATORS]
    shown = [row for i, row in enumerate(operators) if i < _OPERATORS or row in busiest]
    return [
        f"A {name} step: {step['requests']} requests, {step['tokens']} tokens",
        f"  launches     {step['launches']}, of which {step['launches_a_layer']:.1f} a target "
        f"layer; {step['task_updates']} task updates and {step['host_copies']} host copies",
        f"  collectives  {step['collectives']}, of which {step['collectives_a_layer']:.1f} a "
        f"target layer, on {step['collective_bytes'] / MIB:,.1f} MiB",
        f"  bytes moved  {step['bytes'] / GIB:.2f} GiB, {step['bytes'] / floor:.2f} times "
        f"the floor of {weights / GIB:.2f} GiB of weights and {kv / GIB:.2f} GiB of KV"
        + f", with {state / GIB:.2f} GiB of recurrent state"
        * bool(state),
        f"  sampler      {step['sampler_passes']:.1f} passes over the float32 logits",
        *_table("By part", step["by_part"], "{part}"),
        *_table(f"By operator ({len(shown)} of {len(operators)})", shown, "{operator}"),
        *_table("Off the AI Cores", step["off_ai_cores"], "{operator} at {line}: {why}"),
    ]


def _table(title: str, rows: list[dict], label: str) -> list[str]:
    if not rows:
        return [f"  {title}: none"]
    return [
        f"  launches        MiB  {title}",
        *(f"  {r['launches']:8} {r['bytes'] / MIB:10,.1f}  {label.format(**r)}" for r in rows),
    ]
