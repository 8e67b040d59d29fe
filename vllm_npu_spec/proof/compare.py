"""Run work on the device, eagerly and as a graph, and hold it against the CPU reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_npu_spec.devices import get_device
from vllm_npu_spec.devices.graph import Graph
from vllm_npu_spec.ops.graph_params import ROLES, GraphParams, RoleParams, Workspace
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.ways import ANY_SIZE, Ways
from vllm_npu_spec.proof.circular import with_functions_run
from vllm_npu_spec.proof.errors import NotApplicable

DEVICE = get_device()
DTYPE = DEVICE.auto_dtypes[0]
EXACT = DTYPE is torch.float32
REFERENCE = Kernels()
LARGE = 1 << 31  # elements: a kernel that counts in int32 goes wrong from here on


def tolerance(dtype: torch.dtype) -> float:
    """Of a row's length. Rounding to bfloat16 costs up to 1%; one key too many costs over 10%."""
    return 1e-4 if dtype is torch.float32 else 0.03


TOLERANCE = tolerance(DTYPE)


def randn(*shape: int, scale: float = 1.0, dtype: torch.dtype = DTYPE) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def large_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For a tensor of over `LARGE` elements."""
    if DEVICE.name == "cpu":
        raise NotApplicable("only a card's kernels may count in 32 bits")
    try:
        return torch.empty(shape, dtype=dtype, device=DEVICE.torch_device)
    except torch.OutOfMemoryError:
        raise NotApplicable("the card has too little free memory for so large a tensor") from None


def on_device(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(DEVICE.torch_device, copy=True), tree)


def in_float32(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, tree)


def on_host(tree: Any) -> list[Tensor]:
    DEVICE.synchronize()
    return [x.to("cpu", copy=True) for x in tree_leaves(tree) if isinstance(x, Tensor)]


@contextmanager
def using(work: str, way: str) -> Iterator[None]:
    """On a device that has that way."""
    kernels, before = DEVICE.kernels, DEVICE.kernels.ways
    if work not in DEVICE.offers or way not in [each.name for each in DEVICE.offers[work].ways]:
        raise NotApplicable(f"this device has no way {way!r} of {work}")
    kernels.ways = Ways(before | {work: [(ANY_SIZE, way)]})
    try:
        yield
    finally:
        kernels.ways = before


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
) -> float | None:
    """The error, or None if the device only ran the reference again and so proved nothing.

    `want` is a function that runs the reference, or values that owe nothing to the plugin's code.
    """
    circular = False
    if callable(want) and DEVICE.torch_device.type == "cpu":
        want, of_reference = with_functions_run(want)
        got, of_device = with_functions_run(lambda: work({}))
        circular = bool(of_reference & of_device)
    else:
        want, got = want() if callable(want) else want, work({})
    want = on_host(want)
    error = error_of(on_host(got), want, "in eager mode", limit)
    if captured:
        graph = new_graph()
        result = graph.capture(work)
        graph.replay()
        error = max(error, error_of(on_host(result), want, "in a graph", limit))
    return None if circular else error


def compare_kernel(call: Callable[..., Any], *args: Any, captured: bool = True) -> float | None:
    """`call` takes the kernels, then `args`."""
    inputs, want = on_device(args), partial(call, REFERENCE, *in_float32(args))
    return compare(lambda _: call(DEVICE.kernels, *inputs), want, captured)


def remark(*errors: float | None) -> str:
    shown = [error for error in errors if error is not None]
    if not shown:
        raise NotApplicable("this device runs the reference itself")
    text = f"error {max(shown):.1e}" if max(shown) else "exact"
    return text if len(shown) == len(errors) else f"{text} in {len(shown)} of {len(errors)} cases"
