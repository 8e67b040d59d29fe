"""Record the operator calls of a step, and replay them without the Python that made them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_npu_spec.devices.cpu.strict import NoHostMethods, check_op
from vllm_npu_spec.devices.graph import Graph, Result, RoleParams


@dataclass(frozen=True, slots=True)
class Value:
    """Stands for a tensor that an earlier call of the tape computes."""

    index: int


@dataclass(slots=True)
class Call:
    op: Callable[..., Any]
    args: list[Any]  # any tensor here predates the capture, and is held by reference
    kwargs: dict[str, Any]
    results: list[int]  # where the returned tensors go
    last_uses: list[int] = field(default_factory=list)


def resolve(arg: Any, values: list[Any]) -> Any:
    if type(arg) is Value:
        return values[arg.index]
    return [resolve(item, values) for item in arg] if type(arg) is list else arg


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def waited(collective: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = collective(*args, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            work.wait()
        return result

    return run


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.tensors: list[Tensor] = []  # kept alive, so that their ids stay unique
        self.values: dict[int, Value] = {}
        self.last_use: dict[int, Call] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "vllm":  # Python that reads the forward context: record what it calls.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        check_op(op, args, kwargs)
        call = Call(waited(op) if op.namespace == "c10d" else op, [], {}, [])
        call.args = [self._freeze(arg, call) for arg in args]
        call.kwargs = {name: self._freeze(arg, call) for name, arg in kwargs.items()}
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            call.results.append(len(self.tensors))
            self.values[id(tensor)] = Value(len(self.tensors))
            self.last_use[len(self.tensors)] = call
            self.tensors.append(tensor)
        self.calls.append(call)
        return result

    def _freeze(self, arg: Any, call: Call) -> Any:
        if isinstance(arg, list | tuple):
            return [self._freeze(item, call) for item in arg]
        if isinstance(arg, Tensor) and (value := self.values.get(id(arg))):
            self.last_use[value.index] = call
            return value
        return arg


class CpuGraph(Graph):
    """Intermediate tensors are made anew in each replay, so an idle graph holds little memory."""

    def capture(self, work: Callable[[RoleParams], Result]) -> Result:
        with NoHostMethods(), Recorder() as recorder:
            result = work(self.params)
        self._calls, self._num_values = recorder.calls, len(recorder.tensors)
        self._outputs = [
            (tensor, recorder.values[id(tensor)].index)
            for tensor in tensors_in(result)
            if id(tensor) in recorder.values
        ]
        kept = {index for _, index in self._outputs}
        for index, call in recorder.last_use.items():
            if index not in kept:
                call.last_uses.append(index)
        return result

    def replay(self) -> None:
        values: list[Any] = [None] * self._num_values
        for call in self._calls:
            args = [resolve(arg, values) for arg in call.args]
            kwargs = {name: resolve(arg, values) for name, arg in call.kwargs.items()}
            result = call.op(*args, **kwargs)
            if call.results:
                for index, tensor in zip(call.results, tensors_in(result), strict=True):
                    values[index] = tensor
            for index in call.last_uses:
                values[index] = None
        for tensor, index in self._outputs:
            tensor.copy_(values[index])
