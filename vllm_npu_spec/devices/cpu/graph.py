"""Record the operator calls of a step, and replay them without the Python that made them.

As on a card, every address is fixed at capture. Views and allocations are then no work at all,
and a replay is a list of kernels with their arguments already bound.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_npu_spec.devices.cpu.ops import COMPILED, as_arrays, match_torch_threads
from vllm_npu_spec.devices.cpu.shortcuts import shortcut
from vllm_npu_spec.devices.cpu.strict import NoHostMethods, check_op
from vllm_npu_spec.devices.graph import Graph, Result
from vllm_npu_spec.ops.graph_params import RoleParams

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}

# Memory for intermediate tensors, which all graphs share, by (size class, index in the class).
Pool = dict[tuple[int, int], UntypedStorage]


@dataclass(slots=True)
class Buffer:
    """The memory behind some tensors of a capture."""

    storage: UntypedStorage
    first_call: int | None  # None for memory that outlives a replay
    last_call: int = 0


@dataclass(slots=True)
class View:
    """A tensor as it was when a call took it."""

    buffer: Buffer
    dtype: torch.dtype
    geometry: tuple[Any, ...]  # offset, shape and strides


@dataclass(slots=True)
class Call:
    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: dict[int, View]  # where the new ones among the returned tensors go

    def bind(self) -> Callable[[], object]:
        op, args = self.op, thaw(self.args)
        if op in COMPILED:
            return partial(COMPILED[op], *as_arrays(args))
        run = partial(op, *args, **{name: thaw(arg) for name, arg in self.kwargs.items()})
        places = {index: thaw(view) for index, view in self.results.items()}
        if not self.kwargs and (quick := shortcut(op, args, list(places.values()))):
            return quick

        def run_and_wait() -> None:
            result = run()
            work = result[-1] if isinstance(result, tuple) else result
            if work is not None:
                work.wait()

        def run_and_store() -> None:
            results = tensors_in(run())
            for index, place in places.items():
                place.copy_(results[index])

        return run_and_wait if op.namespace == "c10d" else run_and_store if places else run


def thaw(arg: Any) -> Any:
    if type(arg) is View:
        return torch.empty(0, dtype=arg.dtype).set_(arg.buffer.storage, *arg.geometry)
    return [thaw(item) for item in arg] if type(arg) is list else arg


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.buffers: dict[UntypedStorage, Buffer] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "vllm":  # Python that reads the forward context: record what it calls.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        check_op(op, args, kwargs)
        call = Call(op, self._freeze(args), {k: self._freeze(v) for k, v in kwargs.items()}, {})
        result = op(*args, **kwargs)
        for index, tensor in enumerate(tensors_in(result)):
            storage = tensor.untyped_storage()
            if storage not in self.buffers:
                self.buffers[storage] = Buffer(storage, len(self.calls))
                call.results[index] = self._freeze(tensor)
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        is_view = op.namespace == "aten" and result is not None and not (call.results or writes)
        if not is_view and op.overloadpacket not in ALLOCATIONS:
            self.calls.append(call)
        return result

    def _freeze(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._freeze(item) for item in arg]
        if not isinstance(arg, Tensor):
            return arg
        storage = arg.untyped_storage()
        buffer = self.buffers.get(storage) or self.buffers.setdefault(
            storage, Buffer(storage, None)
        )
        buffer.last_call = len(self.calls)
        return View(buffer, arg.dtype, (arg.storage_offset(), arg.shape, arg.stride()))


def move_to_pool(buffers: list[Buffer], pool: Pool) -> None:
    """Buffers that are never in use at the same time get the same memory."""
    holders: dict[int, list[Buffer]] = defaultdict(list)
    for buffer in buffers:
        if buffer.first_call is None:
            continue
        size = 1 << (buffer.storage.nbytes() - 1).bit_length()
        peers = holders[size]
        free = (i for i, peer in enumerate(peers) if peer.last_call < buffer.first_call)
        index = next(free, len(peers))
        peers[index : index + 1] = [buffer]
        if (size, index) not in pool:
            pool[size, index] = UntypedStorage(size)
        buffer.storage = pool[size, index]


class CpuGraph(Graph):
    def __init__(self, graph_params: RoleParams, pool: Pool) -> None:
        super().__init__(graph_params)
        self._pool = pool
        self._bound: list[Callable[[], object]] | None = None

    def capture(self, work: Callable[[RoleParams], Result]) -> Result:
        with NoHostMethods(), Recorder() as recorder:
            result = work(self.graph_params)
        for tensor in tensors_in(result):
            if buffer := recorder.buffers.get(tensor.untyped_storage()):
                buffer.first_call = None
        move_to_pool(list(recorder.buffers.values()), self._pool)
        self._calls, self._bound = recorder.calls, None
        return result

    @torch.inference_mode()
    def replay(self) -> None:
        if self._bound is None:  # Most graphs are never replayed, so start-up does not bind them.
            self._bound = [call.bind() for call in self._calls]
        match_torch_threads()
        for run in self._bound:
            run()
