"""The prompts of a CSV or TSV file: one of its columns, found by the header."""

import csv
import io
from pathlib import Path

from vllm_npu_spec.tools.bench.workload import BenchError

COLUMNS = ("prompt", "question", "text")  # The first that a table has is taken.
DELIMITERS = ",;\t"  # Spreadsheets write a semicolon where the comma is the decimal mark.


def is_table(path: Path, first_line: str) -> bool:
    """By its name, or by a header of several one-word names, which is no one's prompt."""
    _, names = _header(first_line)
    has_header = len(names) > 1 and not any(" " in name for name in names)
    return has_header or path.suffix.lower() in (".csv", ".tsv")


def read_table(path: Path, text: str, first_line: str) -> dict[str, str]:
    """The prompts, by their place in the file."""
    delimiter, names = _header(first_line)
    if not names:
        raise BenchError(
            f"{path} has no column named prompt, question or text: it starts with "
            f"{first_line[:60]!r}. Put a header with one of these names in its first line."
        )
    column = next(name for name in COLUMNS if name in names)
    if names.count(column) > 1:
        raise BenchError(f"{path} has two columns named {column}. Rename one.")
    prompts = {}
    for place, row in list(_rows(path, text, delimiter).items())[1:]:
        if len(row) != len(names):
            raise BenchError(
                f"{path}, {place}: the row has {len(row)} cells, but the header has {len(names)}. "
                f"Give it every cell, with double quotes around any that holds {delimiter!r}."
            )
        prompts[place] = row[names.index(column)]
        if not prompts[place].strip():
            raise BenchError(f"{path}, {place}: its {column} is empty. Fill it in or drop the row.")
    return prompts


def _header(line: str) -> tuple[str, list[str]]:
    """The delimiter under which the line names a column of prompts, and its names; or no names."""
    for delimiter in DELIMITERS:
        names = [name.strip().strip('"').lower() for name in line.split(delimiter)]
        if set(names) & set(COLUMNS):
            return delimiter, names
    return "", []


def _rows(path: Path, text: str, delimiter: str) -> dict[str, list[str]]:
    """Those that are not blank, by the line on which each starts."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # A prompt may be a whole book.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, place = {}, "line 1"
    try:
        for row in reader:
            if "".join(row).strip():
                rows[place] = row
            place = f"line {reader.line_num + 1}"
    except csv.Error as error:
        raise BenchError(f"{path}, {place}: {error}. Check its double quotes.") from error
    return rows
