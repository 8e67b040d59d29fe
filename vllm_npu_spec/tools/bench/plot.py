"""Tokens a second as bars. This file alone needs the `bench` extra."""

import warnings
from pathlib import Path
from textwrap import wrap
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vllm_npu_spec.tools.bench.engine import WAYS
from vllm_npu_spec.tools.bench.report import Row, by_case, conditions

WIDTH, LINE = 9.0, 0.25  # inches
NOTE_CHARACTERS = 120
ONE_REPLAY, OTHER_WAYS, PEERS = "#3d8be0", "#a9c9ee", "#b5b5b5"
LEGEND = "A whisker runs from the slowest turn to the fastest. In brackets: the 95% range."
# Text stays text: not outlines, and not a formula if a model's name has a dollar sign.
STYLE = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}


def save(summary: dict[str, Any], path: Path) -> None:
    with style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw the text.
        plot(summary).savefig(path, format="svg", bbox_inches="tight")


def plot(summary: dict[str, Any]) -> Figure:
    """Each case has its own scale, from zero."""
    cases = by_case(summary["rows"])
    heights = [len(rows) for rows in cases.values()]
    notes = [
        line for note in (LEGEND, *summary["warnings"]) for line in wrap(note, NOTE_CHARACTERS)
    ]
    lines = sum(heights) + 1.5 * len(cases) + len(notes) + 2
    figure = Figure(figsize=(WIDTH, LINE * lines), layout="constrained")
    figure.suptitle(_printable(f"{summary['model']}: tokens a second\n{conditions(summary)}"))
    figure.supxlabel(_printable("\n".join(notes)), size="medium", color="#555")
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=heights)
    for (axes,), (case, rows) in zip(panels, cases.items(), strict=True):
        axes.set_title(str(case).capitalize(), loc="left", weight="bold")
        _bars(axes, rows)
    return figure


def _bars(axes: Axes, rows: list[Row]) -> None:
    for y, row in enumerate(rows):
        way = row["way"]
        colour = ONE_REPLAY if way == "replay" else OTHER_WAYS if way in WAYS else PEERS
        axes.barh(y, row["tokens_per_second"], color=colour)
        axes.plot(row["spread"], [y, y], "k|-", linewidth=1)
        axes.text(1.01, y, _figures(row), transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(rows)), [_printable(row["label"]) for row in rows])
    axes.set(xticks=[], frame_on=False, ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(left=False)


def _figures(row: Row) -> str:
    rate = row["tokens_per_second"]
    figures = f"{rate:,.{2 if rate < 10 else 1}f}"
    if "speedup" in row:
        figures += f", {row['speedup']:.2f}x"
        figures += " ({:.2f}-{:.2f})".format(*row["speedup_range"]) if row["speedup_range"] else ""
        figures += " ?" * row["within_noise"]
    return figures


def _printable(text: str) -> str:
    """A name from the command line may hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
