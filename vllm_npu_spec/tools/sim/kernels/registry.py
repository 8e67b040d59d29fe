"""Registers a kernel, and does for it what every kernel needs: defaults, counts and faults."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from vllm_npu_spec.tools.sim import counters, faults
from vllm_npu_spec.tools.sim.errors import LimitError, require
from vllm_npu_spec.tools.sim.state import STATE
from vllm_npu_spec.tools.sim.tensors import by_name, tensors_in, written_by

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_LIBRARY = torch.library.Library("npu", "IMPL")
_models: dict[object, Callable[[dict], object]] = {}


@functools.cache
def _defaults(op: OpOverload) -> dict:
    specs = op._schema.arguments
    return {spec.name: spec.default_value for spec in specs if spec.has_default_value()}


def complete(op: OpOverload, args: Any, kwargs: dict) -> dict:
    return _defaults(op) | by_name(op, args, kwargs)


def require_floats(*tensors: torch.Tensor) -> None:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) > 1 or not dtypes <= set(FLOATS):
        raise LimitError(f"needs one dtype, float16 or bfloat16, not {sorted(map(str, dtypes))}")


def require_contiguous(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        require(tensor is None or tensor.is_contiguous(), f"{name} must be contiguous")


def check_limits(op: OpOverload, args: Any, kwargs: dict) -> Any:
    """Runs the kernel on meta tensors. One that needs values returns None after its limits."""
    require(op in _models, f"npu-sim has no model of {op}")
    return _models[op](by_name(op, args, kwargs))


def kernel(name: str, parameters_of: Callable | None = None) -> Callable:
    """The function gets the arguments that it names. Any other must have its default value."""
    base, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.npu, base), overload or "default")
    defaults = _defaults(op)
    faults.OPERATORS.add(base)

    def register(function: Callable) -> Callable:
        modelled = {spec.name for spec in op._schema.arguments} & {
            parameter
            for source in (function, parameters_of or function)
            for parameter in inspect.signature(source).parameters
        }

        def model(passed: dict) -> Any:
            for key in passed.keys() - modelled:
                same = not torch.is_tensor(passed[key]) and passed[key] == defaults[key]
                require(same, f"{name}: npu-sim does not model {key}")
            arguments = defaults | passed
            try:
                with torch.no_grad():
                    return function(**{key: arguments[key] for key in modelled})
            except LimitError as error:
                raise LimitError(f"{name}: {error}") from None

        def call(*args: Any, **kwargs: Any) -> Any:
            STATE.require_device()
            passed = by_name(op, args, kwargs)
            if STATE.update:
                STATE.update.take(op, defaults | passed)
                return tuple(passed["out"])
            if STATE.pending and not STATE.replaying:
                STATE.pending.overtaken(f"{name} is called")
            result = model(passed)
            if STATE.capture is None:
                _account(base, result)
                faults.strike(base, lambda: next(tensors_in([result, written_by(op, (), passed)])))
            return result

        _LIBRARY.impl(name, call, "CPU")
        _models[op] = model
        return function

    return register


def _account(name: str, result: Any) -> None:
    counters.calls[name] += 1
    STATE.largest_result = max(STATE.largest_result, sum(t.nbytes for t in tensors_in(result)))
    if "attention" in name and not STATE.replaying:
        counters.publish()
