"""The report for a reader. `--json` has the rows that this leaves out."""

GIB, MIB = 1 << 30, 1 << 20
_OPERATORS = 12  # by bytes, and as many by launches


def as_text(report: dict) -> str:
    head = [
        f"Dry run of: {report['line']}",
        f"Rank 0 of {report['ranks']}, {report['layers']} layers, {report['graphs']} graphs; "
        f"{report['batch']} requests with prompts of {report['context']} tokens.",
        *report["notes"],
    ]
    steps = [_step(name, report[name]) for name in ("prefill", "decode")]
    return "\n\n".join("\n".join(lines) for lines in (head, _memory(report["memory"]), *steps))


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
    operators = step["by_operator"]
    busiest = sorted(operators, key=lambda row: -row["launches"])[:_OPERATORS]
    shown = [row for i, row in enumerate(operators) if i < _OPERATORS or row in busiest]
    return [
        f"A {name} step: {step['requests']} requests, {step['tokens']} tokens",
        f"  launches     {step['launches']}, of which {step['launches_a_layer']:.1f} a target "
        f"layer; {step['task_updates']} task updates and {step['host_copies']} host copies",
        f"  collectives  {step['collectives']}, of which {step['collectives_a_layer']:.1f} a "
        f"target layer, on {step['collective_bytes'] / MIB:,.1f} MiB",
        f"  bytes moved  {step['bytes'] / GIB:.2f} GiB, {step['bytes'] / (weights + kv):.2f} times "
        f"the floor of {weights / GIB:.2f} GiB of weights and {kv / GIB:.2f} GiB of KV",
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
