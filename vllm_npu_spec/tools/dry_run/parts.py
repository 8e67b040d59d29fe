"""Which part of the step makes a launch, and at which line of source."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from torch import nn

if TYPE_CHECKING:
    from vllm_npu_spec.ops.kernels import Kernels
    from vllm_npu_spec.runner.step import Step

LAYERS, SAMPLER, DRAFTER, REST = "target layers", "sampler", "drafter", "the rest"

_TOOLS = Path(__file__).parents[1]


class Parts:
    """Wraps the methods through which a step enters each of its parts."""

    def __init__(self) -> None:
        self._entered: list[str] = []

    @property
    def current(self) -> str:
        """The outermost part counts, so a drafter's draws are the drafter's.

        But attention is planned once a pass, by the first layer, and is no cost of each layer.
        """
        if not self._entered or self._entered[:2] == [LAYERS, REST]:
            return REST
        return self._entered[0]

    @contextlib.contextmanager
    def following(self, step: "Step", kernels: "Kernels") -> Iterator[None]:
        # Python looks `__call__` up on the class.
        entries: list[tuple[object, str, str]] = [(type(step.sampler), "__call__", SAMPLER)]
        entries += [(step.sampler, name, SAMPLER) for name in ("admit", "commit")]
        entries += [(layer, "forward", LAYERS) for layer in _decoder_layers(step.target.model)]
        entries += [(kernels, "plan_attention", REST)]
        if step.proposer:
            entries += [(step.proposer, "propose", DRAFTER)]
        if step.lookup:
            entries += [(step.lookup, name, DRAFTER) for name in ("begin", "end", "learn")]
        with contextlib.ExitStack() as patches:
            for owner, name, part in entries:
                wrapper = self._entering(part, getattr(owner, name))
                patches.enter_context(patch.object(owner, name, wrapper))
            yield

    def _entering(self, part: str, function: Callable) -> Callable:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._entered.append(part)
            try:
                return function(*args, **kwargs)
            finally:
                self._entered.pop()

        return call


def _decoder_layers(module: nn.Module) -> Iterator[nn.Module]:
    """vLLM keeps them in a model's outermost list of modules."""
    if isinstance(module, nn.ModuleList):
        yield from module.children()
    else:
        for child in module.children():
            yield from _decoder_layers(child)


def source_line() -> str:
    """The innermost caller in the plugin or in vLLM. It only labels a launch for the reader."""
    frame = inspect.currentframe()
    while frame:
        if file := _short_name(frame.f_code.co_filename):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"


@functools.cache
def _short_name(filename: str) -> str | None:
    """Within the plugin, or with `vllm/` in front within vLLM."""
    path = Path(filename)
    if path.is_relative_to(_TOOLS):
        return None
    for start, folder in reversed(list(enumerate(path.parts))):
        if folder in ("vllm_npu_spec", "vllm"):
            return "/".join(path.parts[start + (folder != "vllm") :])
    return None
