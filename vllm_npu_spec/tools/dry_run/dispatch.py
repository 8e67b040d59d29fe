"""The dry device: checks each operator, gives it results without data, and counts its launch.

Shape functions are slow and the layers repeat, so each signature is worked out only once.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_npu_spec.tools.dry_run.card import Card
from vllm_npu_spec.tools.dry_run.parts import Parts, source_line
from vllm_npu_spec.tools.dry_run.traffic import Meter, Traffic, size
from vllm_npu_spec.tools.sim import streams, strict
from vllm_npu_spec.tools.sim.ai_cores import leaves_ai_cores
from vllm_npu_spec.tools.sim.errors import CaptureError, HostTensorError, SimError, require
from vllm_npu_spec.tools.sim.kernels.registry import check_limits, complete
from vllm_npu_spec.tools.sim.state import STATE
from vllm_npu_spec.tools.sim.tensors import by_name, storage_id, tensors_in

_CPU, _COMPOSITE = DispatchKeySet(DispatchKey.CPU), DispatchKey.CompositeImplicitAutograd
_COPIES = {"copy_", "_to_copy"}
_NO_LAUNCH = ("empty", "new_empty", "lift_fresh", "_npu_fused_infer_attention_score_v2_get_max")
KERNEL, COLLECTIVE, TRANSFER = "kernel", "collective", "transfer"


@dataclass(frozen=True)
class Operation:
    """All calls of one signature."""

    name: str
    kind: str
    traffic: Traffic
    first_input: tuple[int, ...] = ()  # its shape
    off_cores: str | None = None  # why it leaves the AI Cores
    uncapturable: str | None = None


class Launch(NamedTuple):
    operation: Operation
    part: str
    line: str
    replayed: bool = False
    beside: bool = False  # on a second stream
    is_task: bool = False  # The host releases it in each replay.
    updated: bool = False  # And in this one, it also renewed its lengths.


class _Fresh(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """Also collects the tensors, in the order of `tensors_in`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.is_meta, not value.storage_offset()
    if isinstance(value, list | tuple):
        return tuple([_signature(item, tensors) for item in value])
    return value if type(value) is int else (type(value), value)


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


class DryDevice(TorchDispatchMode):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        self.launches: list[Launch] | None = None  # while a step is being counted
        self.tape: Any = None  # while a graph is being captured
        self.meter, self.parts = Meter(), Parts()
        self._known: dict[tuple, tuple[Callable, Operation | None]] = {}

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, space = kwargs or {}, op.namespace
        if space == "aten":
            if op.is_view and op._opname != "to":
                view = op(*args, **kwargs)
                if not _is_composite(op) or _same_storage(view, args[0]):
                    return view
            if _is_composite(op):  # Its parts are the launches.
                with self:
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
        elif space == "vllm":  # Python that calls other operators
            with self:
                return op.redispatch(_CPU, *args, **kwargs)
        elif space == "c10d":
            return self._collective(op, args, kwargs)
        elif space in ("prim", "profiler"):
            return op(*args, **kwargs)
        elif space == "npu" and STATE.update:
            STATE.update.take(op, complete(op, args, kwargs))
            return tuple(kwargs["out"])
        return self._call(op, args, kwargs)

    def _call(self, op: OpOverload, args: Any, kwargs: dict) -> Any:
        tensors: list[Tensor] = []
        signature = _signature((args, tuple(kwargs.values())), tensors)
        device = kwargs.get("device")
        if not (any(t.is_meta for t in tensors) or (device and device.type == "meta")):
            require(op.namespace != "npu", f"{op} got only host tensors", HostTensorError)
            return op(
                *args, **(kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else kwargs)
            )

        key = op, signature, tuple(kwargs), torch.get_default_dtype()
        if key not in self._known:
            self._known[key] = self._learn(op, args, kwargs, tensors)
        run, operation = self._known[key]
        if operation and operation.uncapturable and STATE.capture:
            raise CaptureError(operation.uncapturable)
        result = run(args, kwargs, tensors)
        if op._opname == "all":
            result.untyped_storage().made_by_all = True
        if operation:
            self._launch(operation, op, args, kwargs)
        return result

    def _launch(self, operation: Operation, op: OpOverload, args: Any, kwargs: dict) -> None:
        if self.tape is not None:
            beside = not streams.is_current_stream_capturing()
            launch = Launch(operation, self.parts.current, source_line(), True, beside)
            self.tape.add(launch, op, args, kwargs)
        elif self.launches is not None:
            self.launches.append(Launch(operation, self.parts.current, source_line()))

    def _learn(
        self, op: OpOverload, args: Any, kwargs: dict, tensors: list[Tensor]
    ) -> tuple[Callable, Operation | None]:
        """How to make the results of such a call, and its launch if it has one."""
        name = op._opname
        require(op.namespace in ("aten", "npu"), f"{op} has no NPU kernel", SimError)
        if name not in _COPIES:
            _refuse_host_tensors(op, args, kwargs)
        if reading := _host_read(op, args, kwargs):
            why = f"{op} makes a host read in a capture"
            return reading, Operation(name, TRANSFER, Traffic(size(args)), uncapturable=why)

        layouts = [(t.shape, t.stride()) for t in tensors]
        result = _shape_function(op, args, kwargs)
        inputs = {id(tensor): place for place, tensor in enumerate(tensors)}
        storages = set(map(storage_id, tensors))
        aliases = any(id(t) not in inputs and storage_id(t) in storages for t in tensors_in(result))
        resizes = layouts != [(t.shape, t.stride()) for t in tensors]
        if aliases or resizes or torch.Tag.inplace_view in op.tags:
            run: Callable = functools.partial(self._run_again, op)
        else:
            fresh = lambda t: _Fresh(t.shape, t.stride(), t.dtype)  # noqa: E731
            recipe = _map(lambda t: inputs[id(t)] if id(t) in inputs else fresh(t), result)
            run = lambda args, kwargs, tensors: self._make(recipe, tensors, op)  # noqa: E731
        if aliases or torch.Tag.inplace_view in op.tags or name.startswith(_NO_LAUNCH):
            return run, None
        traffic = self.meter.measure(op, args, kwargs, result)
        if not traffic.moved:
            return run, None
        if name in _COPIES and not all(t.is_meta or not t.dim() for t in tensors):
            why = f"{op} copies from the host in a capture, which a replay does not repeat"
            return run, Operation(name, TRANSFER, traffic, uncapturable=why)
        refusal = _refusal(op, args, kwargs, result)
        off_cores = leaves_ai_cores(op, args, kwargs)
        if refusal and "fall back" in refusal:
            off_cores = "no NPU kernel, so it runs on the host"
        shape = tuple(tensors[0].shape) if tensors else ()
        return run, Operation(
            name, COLLECTIVE if traffic.ranks else KERNEL, traffic, shape, off_cores, refusal
        )

    def _make(self, recipe: Any, tensors: list[Tensor], op: OpOverload) -> Any:
        if type(recipe) is _Fresh:
            made = torch.empty_strided(
                recipe.shape, recipe.stride, dtype=recipe.dtype, device="meta"
            )
            self.card.allocate(made, op)
            return made
        if type(recipe) is int:
            return tensors[recipe]
        return recipe and type(recipe)(self._make(part, tensors, op) for part in recipe)

    def _run_again(self, op: OpOverload, args: Any, kwargs: dict, tensors: list[Tensor]) -> Any:
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            self.card.allocate(tensor, op)
        return result

    def _collective(self, op: OpOverload, args: Any, kwargs: dict) -> Any:
        tensors = list(tensors_in(args))
        on_device = any(tensor.is_meta for tensor in tensors)
        if on_device:
            _refuse_host_tensors(op, args, kwargs)
            largest = max(map(size, tensors))
            (group,) = (
                value
                for name, value in by_name(op, args, kwargs).items()
                if name == "process_group"
            )
            ranks = tuple(dist.get_process_group_ranks(dist.ProcessGroup.unbox(group)))
            traffic = Traffic(
                largest, sent=largest * (1 + ("allreduce" in op._opname)), ranks=ranks
            )
            self._launch(Operation(op._opname.strip("_"), COLLECTIVE, traffic), op, args, kwargs)
        return op.redispatch(_CPU, *args, **kwargs)


def _same_storage(view: Any, source: Tensor) -> bool:
    return not isinstance(view, Tensor) or storage_id(view) == storage_id(source)


def _map(function: Callable, result: Any) -> Any:
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(_map(function, r) for r in result)
    require(result is None or isinstance(result, Tensor), f"unexpected result {result}", SimError)
    return None if result is None else function(result)


def _refuse_host_tensors(op: OpOverload, args: Any, kwargs: dict) -> None:
    """Torch's own operators take a host tensor without dimensions as a number."""
    for name, value in by_name(op, args, kwargs).items():
        for tensor in tensors_in(value):
            if not tensor.is_meta and (tensor.dim() or op.namespace != "aten"):
                raise HostTensorError(
                    f"{op} runs on the device, but its `{name}` is a host tensor: {tensor.dtype} "
                    f"{list(tensor.shape)}, at {source_line()}"
                )


def _host_read(op: OpOverload, args: Any, kwargs: dict) -> Callable | None:
    """Answers the host as though the device held zeros, and every check of them passed."""
    name = op._opname
    if name == "_local_scalar_dense":
        return lambda args, *_: _scalar(args[0])
    if name == "equal":
        return lambda args, *_: args[0].shape == args[1].shape
    if name == "nonzero":
        return lambda args, *_: args[0].new_empty(args[0].numel(), args[0].dim(), dtype=torch.int64)
    if name == "copy_" and not args[0].is_meta:
        return lambda args, *_: args[0].zero_()
    if name == "_to_copy" and (kwargs.get("device") or args[0].device).type == "cpu":
        dtype = kwargs.get("dtype") or args[0].dtype
        return lambda args, *_: torch.zeros(args[0].shape, dtype=dtype, device="cpu")
    return None


def _scalar(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bool:
        return getattr(tensor.untyped_storage(), "made_by_all", False)
    return 0.0 if tensor.is_floating_point() else 0


def _shape_function(op: OpOverload, args: Any, kwargs: dict) -> Any:
    """The wheel's own where it has one, once the rig's kernel has checked the limits."""
    if op.namespace == "npu":
        modelled = check_limits(op, args, kwargs)
        # It returns the caches that it wrote, where the wheel's function would make new ones.
        if op._opname == "npu_kv_rmsnorm_rope_cache":
            return modelled
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.Meta):
            return modelled
    return op(*args, **kwargs)


def _refusal(op: OpOverload, args: Any, kwargs: dict, result: Any) -> str | None:
    """Why the rig would not let a graph hold this call."""
    try:
        strict.refuse_float64(op, [args, kwargs, result])
        if op.namespace == "aten":
            strict.check(op, args, kwargs)
    except CaptureError as error:
        return str(error)
    return None
