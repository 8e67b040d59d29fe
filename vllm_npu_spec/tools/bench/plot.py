"""Tokens a second as bars, in plain SVG."""

from html import escape
from textwrap import wrap
from typing import Any

from vllm_npu_spec.tools.bench.engine import WAYS
from vllm_npu_spec.tools.bench.report import Row, by_case, conditions

WIDTH, MARGIN, LABELS, BARS, LINE = 860, 16, 190, 420, 24
NOTE_CHARACTERS = 120
ONE_REPLAY, OTHER_WAYS, PEERS = "#3d8be0", "#a9c9ee", "#b5b5b5"
LEGEND = "A whisker runs from the slowest turn to the fastest. In brackets: the 95% range."


def plot(summary: dict[str, Any]) -> str:
    """Each case has its own scale, from zero."""
    y, title = LINE + 4, f"{summary['model']}: tokens a second"
    parts = [_text(MARGIN, y, title, 'font-size="16" font-weight="bold"')]
    parts.append(_text(MARGIN, y := y + LINE - 4, conditions(summary), 'fill="#555"'))
    for case, rows in by_case(summary["rows"]).items():
        parts.append(
            _text(MARGIN, y := y + LINE + 10, str(case).capitalize(), 'font-weight="bold"')
        )
        scale = BARS / max(row["spread"][1] for row in rows)
        for row in rows:
            parts += _bar(row, y := y + LINE, scale)
    y += LINE // 2
    for note in (LEGEND, *summary["warnings"]):
        for line in wrap(note, NOTE_CHARACTERS):
            parts.append(_text(MARGIN, y := y + LINE - 6, line, 'fill="#555"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _bar(row: Row, y: int, scale: float) -> list[str]:
    way, rate = row["way"], row["tokens_per_second"]
    colour = ONE_REPLAY if way == "replay" else OTHER_WAYS if way in WAYS else PEERS
    low, high = (LABELS + round(scale * speed) for speed in row["spread"])
    figures = f"{rate:,.{2 if rate < 10 else 1}f}"
    if "speedup" in row:
        figures += f", {row['speedup']:.2f}x"
        figures += " ({:.2f}-{:.2f})".format(*row["speedup_range"]) if row["speedup_range"] else ""
        figures += " ?" * row["within_noise"]
    return [
        _text(LABELS - 8, y, row["label"], 'text-anchor="end"'),
        f'<rect x="{LABELS}" y="{y - 14}" width="{round(scale * rate)}" height="18" '
        f'fill="{colour}"/>',
        f'<path d="M{low} {y - 9}v8m0 -4H{high}m0 -4v8" stroke="black" fill="none"/>',
        _text(LABELS + BARS + 12, y, figures),
    ]


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
