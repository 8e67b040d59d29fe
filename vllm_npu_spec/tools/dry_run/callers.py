"""Who calls an operator, read from the Python stack, so that the product needs no hooks."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

LAYERS, SAMPLER, DRAFTER, REST = "target layers", "sampler", "drafter", "the rest"
EXPERTS, WEIGHTS, REQUESTS = "routed experts", "other weights", "request state"


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


@functools.cache
def _file(filename: str) -> str | None:
    """Within the plugin, or with `vllm/` in front within vLLM."""
    if Path(filename).is_relative_to(Path(__file__).parents[1]):
        return None
    parts = Path(filename).parts
    for start in reversed(range(len(parts))):
        if parts[start] in ("vllm_npu_spec", "vllm"):
            return "/".join(parts[start + (parts[start] != "vllm") :])
    return None


@functools.cache
def _part(code: CodeType) -> str | None:
    file = _file(code.co_filename) or ""
    if file.startswith("spec_decode/") and code.co_name == "propose":
        return DRAFTER
    if file.startswith("sampling/"):
        return SAMPLER
    return LAYERS if code.co_qualname.endswith("DecoderLayer.forward") else None


def part_and_line() -> tuple[str, str]:
    """The outermost known part of the step, and the innermost line of the plugin or of vLLM."""
    part, line, planning = REST, None, False
    for frame in _frames():
        part = _part(frame.f_code) or part
        planning |= frame.f_code.co_qualname == "Metadata.paged"  # once a pass, in its first layer
        if line is None and (file := _file(frame.f_code.co_filename)):
            line = f"{file}:{frame.f_lineno}"
    return REST if planning and part == LAYERS else part, line or "?"


def loaded_part() -> str:
    """What an allocation is for, while the worker loads."""
    for frame in _frames():
        if "Experts" in frame.f_code.co_qualname:
            return EXPERTS
        if (_file(frame.f_code.co_filename) or "").startswith(
            ("state/", "sampling/", "attention/cache")
        ):
            return REQUESTS
    return WEIGHTS
