"""Draw docs/performance.svg from the results of cpu.sh: python benchmarks/plot.py build/bench"""

import json
import sys
from pathlib import Path

from vllm_npu_spec.cli.bench.plot import plot

PANELS = {
    "SmolLM2-1.7B-Instruct, drafted by SmolLM2-135M-Instruct": (
        "transformers",
        "llama.cpp",
        "llama.cpp-draft",
        "pair",
    ),
    "SmolLM2-135M-Instruct, drafted by the demo Eagle3 head": ("demo",),
}


def main(folder: Path) -> None:
    panels = {}
    for heading, names in PANELS.items():
        results = [json.loads((folder / f"{name}.json").read_text()) for name in names]
        rows = [row for result in results for row in result["rows"]]
        panels[heading] = sorted(rows, key=lambda row: row["tokens_per_second"])
    ours = results[-1]
    note = f"{ours['device']}, {ours['threads']} threads; {ours['dtype']}, greedy, batch 1, K=3"
    svg = plot("Tokens a second; the blue bars are vllm-npu-spec", note, panels)
    (Path(__file__).parents[1] / "docs" / "performance.svg").write_text(svg)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
