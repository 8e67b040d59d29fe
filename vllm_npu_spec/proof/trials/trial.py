"""What a trial is, and how it is judged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.proof.compare import (
    DEVICE,
    REFERENCE,
    error_of,
    in_float32,
    new_graph,
    on_device,
    on_host,
    tolerance,
)

INT8_LIMIT = 0.05  # An activation on the edge between two integers may round either way.


class Load(NamedTuple):
    dtype: torch.dtype
    segments: int
    rows: int  # of a segment
    timed: bool = False  # Nobody reads the results.

    @property
    def tokens(self) -> int:
        return self.segments * self.rows

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape) * scale).to(self.dtype)


class Trial(NamedTuple):
    plan: Callable[[RoleParams], Callable[[], Any]]  # A pass calls this, and each layer its result.
    want: Callable[[], Any]  # on the host
    limit: float = 0.0  # of the error, if it is more than the dtype's
    captured: bool = True
    change: Callable[[], None] | None = None  # to other lengths, for a second replay

    def run(self, graph_params: RoleParams) -> Any:
        return self.plan(graph_params)()

    def judge(self, dtype: torch.dtype) -> None:
        """Raise AssertionError for a wrong result."""
        limit = max(self.limit, tolerance(dtype))
        if not self.captured:
            error_of(on_host(self.run({})), on_host(self.want()), "in eager mode", limit)
            return
        graph = new_graph()
        result = graph.capture(self.run)
        graph.replay()
        error_of(on_host(result), on_host(self.want()), "in a graph", limit)
        if self.change:
            self.change()
            graph.replay()
            error_of(on_host(result), on_host(self.want()), "at other lengths", limit)


def on_both(prepare: Callable[..., Callable[[], Any]], *args: Any, **options: Any) -> Trial:
    """`prepare` takes the kernels and then `args`, and returns the call that is to be captured."""
    call = prepare(DEVICE.kernels, *on_device(args))
    return Trial(lambda _: call, lambda: prepare(REFERENCE, *in_float32(args))(), **options)


def of_kernel(name: str, *args: Any, **options: Any) -> Trial:
    return on_both(lambda kernels, *own: lambda: getattr(kernels, name)(*own), *args, **options)
