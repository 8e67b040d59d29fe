"""Verdicts on disk, so that only the first start on a host pays for them."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError


class Record(BaseModel):
    model: str
    setting: str  # a digest of the chip, the software, the shapes and the settings
    faults: dict[str, dict[str, str | None]]  # by work and way; None for a right way
    seconds: dict[str, dict[str, list[float | None]]]  # the card's in a step, by timed size
    sizes: list[int]
    ways: dict[str, list[tuple[int, str]]]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]


def path_of(setting: str) -> Path:
    """Under vLLM's cache folder. `check` reads it without importing vLLM, which may be broken."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or default).expanduser()
    return Path(root, "npu_spec", "ways", f"{setting}.txt")


def read(path: Path) -> Record | None:
    """None for a file that is missing or damaged, or that was made for another setting."""
    with suppress(OSError, ValueError, ValidationError):
        check, _, text = path.read_text(encoding="utf-8").partition("\n")
        record = Record.model_validate_json(text)
        if check == digest(text) and record.setting == path.stem:
            return record
    return None


def read_all() -> Iterator[tuple[Path, Record]]:
    for path in sorted(path_of("").parent.glob("*.txt")):
        if record := read(path):
            yield path, record


def write(record: Record) -> None:
    """Several ranks write the same file at once."""
    path, text = path_of(record.setting), record.model_dump_json(indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(f"{digest(text)}\n{text}")
    os.replace(file.name, path)
