"""Run work on the device, eagerly and as a graph, and hold it against the CPU reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_npu_spec.devices import get_device
from vllm_npu_spec.devices.graph import ROLES, Graph, GraphParams, RoleParams, Workspace
from vllm_npu_spec.devices.kernels import Kernels

DEVICE = get_device()
DTYPE = DEVICE.auto_dtypes[0]
EXACT = DTYPE is torch.float32
# Of a row's length. Rounding to bfloat16 costs up to 1%; one key too many costs over 10%.
TOLERANCE = 1e-4 if EXACT else 0.03
REFERENCE = Kernels()

torch.manual_seed(0)


def randn(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(DTYPE)


def on_device(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(DEVICE.torch_device, copy=True), tree)


def in_float32(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, tree)


def on_host(tree: Any) -> list[Tensor]:
    DEVICE.synchronize()
    return [x.to("cpu", copy=True) for x in tree_leaves(tree) if isinstance(x, Tensor)]


def new_graph() -> Graph:
    DEVICE.release_graphs()
    return DEVICE.new_graph({role: GraphParams(Workspace()) for role in ROLES})


def error_of(
    got: Sequence[Tensor], want: Sequence[Tensor], when: str, limit: float = TOLERANCE
) -> float:
    """The worst row's relative error. Integers must be equal."""
    worst = 0.0
    for actual, expected in zip(got, want, strict=True):
        if actual.shape != expected.shape:
            raise AssertionError(f"Shape {list(actual.shape)}, not {list(expected.shape)}, {when}.")
        if not expected.is_floating_point():
            if wrong := int((actual != expected).sum()):
                raise AssertionError(f"{wrong} of {expected.numel()} values are wrong {when}.")
            continue
        distance = (actual.float() - expected.float()).norm(dim=-1)
        error = float((distance / expected.float().norm(dim=-1).clamp(min=1e-3)).max())
        if not error <= limit:
            raise AssertionError(f"Error {error:.2g} {when}, where {limit:g} is allowed.")
        worst = max(worst, error)
    return worst


def compare(
    work: Callable[[RoleParams], Any], want: Any, captured: bool = True, limit: float = TOLERANCE
) -> float:
    want = on_host(want)
    error = error_of(on_host(work({})), want, "in eager mode", limit)
    if captured:
        graph = new_graph()
        result = graph.capture(work)
        graph.replay()
        error = max(error, error_of(on_host(result), want, "in a graph", limit))
    return error


def compare_kernel(call: Callable[..., Any], *args: Any, captured: bool = True) -> float:
    """`call` takes the kernels, then `args`."""
    inputs, want = on_device(args), call(REFERENCE, *in_float32(args))
    return compare(lambda _: call(DEVICE.kernels, *inputs), want, captured)


def remark(*errors: float) -> str:
    return f"error {max(errors):.1e}" if max(errors) else "exact"
