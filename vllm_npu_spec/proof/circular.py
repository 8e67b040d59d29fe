"""Notice a probe whose device side only runs the reference again.

A device may leave a kernel to the reference code. On a card that still tests the card's own
operators. On CPU tensors both sides are then one computation, and their agreement shows nothing.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

PRODUCT = "vllm_npu_spec."
# The probes themselves, and what prepares the inputs of either side.
NEUTRAL = tuple(
    PRODUCT + name
    for name in ("tools.", "proof.", "ops.span", "ops.finite", "ops.packed", "ops.ways")
)


def with_functions_run(work: Callable[[], Any]) -> tuple[Any, set[str]]:
    """The result, and the names of the plugin's functions that computed it."""
    names = set()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name != "__init__":
            module = frame.f_globals.get("__name__") or ""
            if module.startswith(PRODUCT) and not module.startswith(NEUTRAL):
                names.add(f"{module}.{frame.f_code.co_qualname}")

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        return work(), names
    finally:
        sys.setprofile(before)
