"""Turn a Python function into one operator, which a capture records without looking inside."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numba
import torch
from torch import Tensor

_library = torch.library.Library("npu_spec", "FRAGMENT")
_local = threading.local()

# The kernel behind each compiled operator, which a replay calls without torch's dispatcher.
COMPILED: dict[Any, Callable[..., None]] = {}

# Both use one OpenMP pool, whose size numba overwrites when it starts.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_threads = torch.get_num_threads()
numba.get_num_threads()
torch.set_num_threads(_threads)


def match_torch_threads() -> None:
    """Give numba as many threads as torch has. Each calling thread has its own count."""
    threads = torch.get_num_threads()
    if getattr(_local, "threads", 0) != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        _local.threads = threads


def as_arrays(args: Iterable[Any]) -> list[Any]:
    return [arg.detach().numpy() if isinstance(arg, Tensor) else arg for arg in args]


def _define(name: str, schema: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    _library.define(name + schema)
    _library.impl(name, kernel, "CPU")
    return getattr(torch.ops.npu_spec, name).default


def as_op(kernel: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Like a kernel on a card, `kernel` may read its tensors and branch on them."""
    schema = torch.library.infer_schema(kernel, mutates_args=mutates)
    return _define(kernel.__name__, schema, kernel)


def compiled_op(*signatures: str, outputs: int = 1, parallel: bool = False) -> Callable[..., Any]:
    """Compile a function of arrays, which fills its first `outputs`, as an operator on tensors."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        kernel = numba.njit(
            [f"void({signature})" for signature in signatures],
            parallel=parallel,
            cache=True,
            error_model="numpy",
            fastmath={"contract", "reassoc"},  # Sums may be vectorised; infinities still count.
        )(function)

        def run(*args: Any) -> None:
            match_torch_threads()
            kernel(*as_arrays(args))

        parameters = []
        for i, kind in enumerate(kernel.signatures[0]):
            is_array = isinstance(kind, numba.types.Array)
            name = "Tensor" if is_array else "float" if kind == numba.float32 else "int"
            parameters.append(f"{name}(a{i}!) out{i}" if i < outputs else f"{name} in{i}")
        op = _define(function.__name__, f"({', '.join(parameters)}) -> ()", run)
        COMPILED[op] = kernel
        return op

    return decorate
