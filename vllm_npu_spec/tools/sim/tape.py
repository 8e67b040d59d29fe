"""Records the operators of a capture and runs them again.

Memory that existed before the capture, or that Python still holds after it, keeps its address.
Everything else lives only from the step that makes it to the last that reads it, so a graph does
not hold on to its intermediates.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_npu_spec.tools.sim import strict
from vllm_npu_spec.tools.sim.ai_cores import leaves_ai_cores
from vllm_npu_spec.tools.sim.errors import CaptureError, require
from vllm_npu_spec.tools.sim.tensors import map_leaves, storage_id, tensors_in, written_by

_ZEROS = {"zeros", "new_zeros", "zeros_like", "zero_"}


def _geometry(tensor: torch.Tensor) -> tuple:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


class _View:
    """A tensor in storage that the capture made."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = storage_id(tensor)
        self.geometry = _geometry(tensor)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        dtype, *layout = self.geometry
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


@dataclass
class _Step:
    run: Callable
    args: Any = ()
    kwargs: dict = field(default_factory=dict)
    results: dict[int, Any] = field(default_factory=dict)  # by place among the returned tensors
    last_use_of: list[int] = field(default_factory=list)


def _waited(op: OpOverload) -> Callable:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None and (work := torch.distributed.Work.unbox(work)) is not None:
            work.wait()
        return result

    return run


class Tape(TorchDispatchMode):
    """`claim(op, args, kwargs)` may return a function that stands for the call in each replay."""

    def __init__(self, claim: Callable) -> None:
        super().__init__()
        self.written: set[int] = set()  # storages
        self._claim = claim
        self._steps: list[_Step] = []
        self._made: dict[int, StorageWeakRef] = {}  # a weak reference keeps the id from reuse
        self._zeroed: set[int] = set()  # storages
        self._undo: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._in_operator = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Operators do run, for their shapes. Their effects are taken back at the end."""
        random_state = torch.get_rng_state()
        try:
            with strict.watching(strict.HOST_READS + strict.HOST_DATA, self._refuse), self:
                yield
        finally:
            torch.set_rng_state(random_state)
            with torch.inference_mode():
                while self._undo:
                    tensor, before = self._undo.pop()
                    tensor.copy_(before)
        with torch.inference_mode():
            self._settle()

    def _refuse(self, name: str, args: tuple) -> None:
        what = "a host read" if (torch.Tensor, name) in strict.HOST_READS else "host data"
        require(self._in_operator, f"{name}() in a capture: {what} is not replayed", CaptureError)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op.namespace == "vllm":  # Python that calls other operators
            with self:
                return op.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs
                )
        if op.namespace not in ("aten", "npu", "c10d"):
            raise CaptureError(f"{op} has no NPU kernel")
        self._in_operator = True
        try:
            return self._record(op, args, kwargs)
        finally:
            self._in_operator = False

    def _record(self, op: OpOverload, args: Any, kwargs: dict) -> Any:
        strict.refuse_float64(op, [args, kwargs])
        if op.namespace == "aten":
            strict.check(op, args, kwargs)
            if pattern := leaves_ai_cores(op, args, kwargs):
                raise CaptureError(f"{op} leaves the AI Cores: {pattern}")
        if torch.Tag.inplace_view in op.tags or op._opname.endswith("_get_max_workspace"):
            return op(*args, **kwargs)  # the host's work alone
        written = written_by(op, args, kwargs)
        self.written.update(map(storage_id, written))
        # The KV writes hold back by themselves in a capture, which spares a copy of the cache.
        if op._opname not in ("npu_scatter_pa_kv_cache", "npu_kv_rmsnorm_rope_cache"):
            old = [tensor for tensor in written if storage_id(tensor) not in self._made]
            self._undo += [(tensor.detach(), tensor.clone()) for tensor in old if tensor.numel()]
        run = _waited(op) if op.namespace == "c10d" else op
        result = run(*args, **kwargs)
        strict.refuse_float64(op, result)

        # Composites arrive whole, so only the storage tells a view from a copy.
        inputs = set(map(storage_id, tensors_in([args, kwargs])))
        fresh = {i: t for i, t in enumerate(tensors_in(result)) if storage_id(t) not in inputs}
        if not (fresh or written):
            return result
        if op._opname in _ZEROS:
            self._zeroed.update(map(storage_id, written or fresh.values()))
        if task := self._claim(op, args, kwargs):
            require(
                storage_id(kwargs["workspace"]) not in self._zeroed,
                "the workspace is zeroed in the capture, and so in each replay; allocate it before",
                CaptureError,
            )
            self._steps.append(_Step(task))
            return result
        step = _Step(run, *map_leaves(self._hold, [args, kwargs]))
        for place, tensor in fresh.items():
            self._made[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())
            step.results[place] = _View(tensor)
        self._steps.append(step)
        return result

    def _hold(self, tensor: torch.Tensor) -> Any:
        return _View(tensor) if storage_id(tensor) in self._made else tensor.detach()

    def _settle(self) -> None:
        kept = {
            key: torch.UntypedStorage._new_with_weak_ptr(weak.cdata)
            for key, weak in self._made.items()
            if not weak.expired()
        }
        self.written = (self.written - self._made.keys()) | kept.keys()
        for storage in kept.values():
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).fill_(
                255
            )  # NaN or -1: a capture computes nothing
        last_step: dict[int, _Step] = {}

        def place(view: _View) -> Any:
            if view.storage in kept:
                return view.on(kept[view.storage])
            last_step[view.storage] = step
            return view

        for step in self._steps:
            parts = [step.args, step.kwargs, step.results]
            step.args, step.kwargs, step.results = map_leaves(place, parts, _View)
        for key, step in last_step.items():
            step.last_use_of.append(key)

    @torch.inference_mode()
    def play(self) -> None:
        live: dict[int, torch.Tensor] = {}

        def find(view: _View) -> torch.Tensor:
            tensor = live[view.storage]
            same = _geometry(tensor) == view.geometry
            return tensor if same else view.on(tensor.untyped_storage())

        for step in self._steps:
            kwargs = step.kwargs and map_leaves(find, step.kwargs, _View)
            result = step.run(*map_leaves(find, step.args, _View), **kwargs)
            results = list(tensors_in(result))
            for place, target in step.results.items():
                if isinstance(target, _View):
                    live[target.storage] = results[place]
                else:
                    target.copy_(results[place])
            for storage in step.last_use_of:
                del live[storage]
