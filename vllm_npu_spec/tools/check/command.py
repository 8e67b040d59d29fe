"""The arguments and the report."""

import argparse
import json
import platform
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata

from vllm_npu_spec.ops.ways import Ways
from vllm_npu_spec.proof import store
from vllm_npu_spec.tools.check.catalogue import PROBES
from vllm_npu_spec.tools.check.probing import SOUND, Result, run_probes

PACKAGES = ("vllm-npu-spec", "vllm", "torch", "torch-npu", "transformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with logs, for a report")
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="NAME",
        choices=list(dict.fromkeys(name for p in PROBES for name in (p.group, p.name))),
        help="after the install probes, run only these probes or groups: %(choices)s",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=30.0,
        metavar="SECONDS",
        help="when a kernel counts as hung (default: %(default)g)",
    )


def seconds(text: str) -> float:
    if not 0 < float(text) <= 86_400:
        raise argparse.ArgumentTypeError("must be above 0 and at most 86400")
    return float(text)


def run(args: argparse.Namespace) -> int:
    started, facts, results = time.monotonic(), package_versions(), []
    wanted = {"install", *(args.only or (probe.group for probe in PROBES))}
    probes = [probe for probe in PROBES if {probe.group, probe.name} & wanted]
    for result in run_probes(probes, args.timeout, facts):
        results.append(result)
        if not args.json:
            print(row(result), flush=True)
    passed = all(result.status in SOUND for result in results)
    verdicts = stored_verdicts()
    if args.json:
        report = {
            "verdicts": verdicts,
            "passed": passed,
            "versions": facts,
            "probes": [asdict(r) for r in results],
        }
        print(json.dumps(report, indent=2))
    else:
        for record in verdicts:
            print("", *verdict_rows(record), sep="\n")
        print("", *(f"{name:<14} {value}" for name, value in facts.items()), "", sep="\n")
        counts = Counter[str](result.status for result in results)
        counts["not run"] = len(probes) - len(results)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
        print(f"{'PASSED' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s: {tally}.")
        if not passed:
            print("For a bug report, attach the output of `vllm-npu-spec check --json`.")
    return 0 if passed else 1


def package_versions() -> dict[str, str]:
    versions = {"python": f"{platform.python_version()} on {platform.machine()}"}
    for name in PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


def stored_verdicts() -> list[dict]:
    """What engines have found at their first start on this host."""
    return [record.model_dump() | {"file": str(path)} for path, record in store.read_all()]


def verdict_rows(record: dict) -> Iterator[str]:
    sizes = ", ".join(map(str, record["sizes"]))
    yield f"Ways of {record['model']}, with ms a step at batch {sizes} ({record['file']})"
    for work, in_use in Ways(record["ways"]).in_words().items():
        yield f"  {work:<17}{in_use}"
        for way, fault in record["faults"][work].items():
            times = ", ".join(f"{1000 * x:.2f}" if x else "-" for x in record["seconds"][work][way])
            yield f"    {way:<15}{fault or times}"


def row(result: Result) -> str:
    if result.status in (*SOUND, "skip"):
        return f"{result.status:<6}{result.name:<19}{result.claim:<55}{result.detail}".rstrip()
    explanation = textwrap.indent(f"{result.detail}\n{result.way_out}".strip(), " " * 6)
    return f"{result.status.upper():<6}{result.name:<19}{result.claim}\n{explanation}"
