"""Tokens a second as bars, in plain SVG."""

from html import escape
from itertools import groupby

from vllm_npu_spec.cli.bench.engine import WAYS
from vllm_npu_spec.cli.bench.report import Row

WIDTH, MARGIN, LABELS, BARS, LINE = 760, 16, 190, 490, 24
ONE_REPLAY, OTHER_WAYS, PEERS = "#0b62c4", "#8fb8e6", "#a3a3a3"


def panels_of(rows: list[Row]) -> dict[str, list[Row]]:
    return {
        f"Batch {batch}" + (f", context {context}" if context else ""): list(group)
        for (batch, context), group in groupby(rows, lambda row: (row["batch"], row["context"]))
    }


def plot(title: str, note: str, panels: dict[str, list[Row]]) -> str:
    """Each panel has its own scale, from zero."""
    y = LINE + 4
    parts = [_text(MARGIN, y, title, 'font-size="16" font-weight="bold"')]
    parts.append(_text(MARGIN, y := y + LINE - 4, note, 'fill="#555"'))
    for heading, rows in panels.items():
        parts.append(_text(MARGIN, y := y + LINE + 10, heading, 'font-weight="bold"'))
        top = max(row["tokens_per_second"] for row in rows)
        for row in rows:
            y, way, rate = y + LINE, row["way"], row["tokens_per_second"]
            length = round(BARS * rate / top)
            colour = ONE_REPLAY if way == "replay" else OTHER_WAYS if way in WAYS else PEERS
            parts += [
                _text(LABELS - 8, y, way, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{y - 14}" width="{length}" height="18" fill="{colour}"/>',
                _text(LABELS + length + 6, y, f"{rate:,.{2 if rate < 10 else 1}f}"),
            ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
