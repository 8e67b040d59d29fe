"""What a loaded worker's memory is for, found by following references from its objects.

A storage that none of these functions finds counts among the other weights.
"""

import gc
from collections.abc import Iterable
from types import FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_npu_spec.cache.declarations import Stateful
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.tools.sim.tensors import storage_id

if TYPE_CHECKING:
    from vllm_npu_spec.worker import Worker

EXPERTS, WEIGHTS, REQUESTS = "routed experts", "other weights", "request state"

_LEAD_EVERYWHERE = (nn.Module, type, ModuleType, FunctionType, FrameType)


def request_storages(worker: "Worker") -> set[int]:
    """The rows, the sampler's state, the batches' static inputs, and the layers' state by row."""
    step = worker.runner.step
    return _storages([worker.runner, worker.cache], avoiding=[step.target, step.proposer])


def expert_storages(worker: "Worker") -> set[int]:
    """In whatever form the device has packed them."""
    step = worker.runner.step
    models = filter(None, [step.target.model, step.proposer.model if step.proposer else None])
    modules = [module for model in models for module in model.modules()]
    experts = [vars(module) for module in modules if isinstance(module, RoutedExperts)]
    # The experts also refer to their router's bias.
    others = [m.parameters(recurse=False) for m in modules if not isinstance(m, RoutedExperts)]
    return _storages(experts) - {storage_id(weight) for weights in others for weight in weights}


def _storages(roots: Iterable[object], avoiding: Iterable[object] = ()) -> set[int]:
    """Of the tensors that the roots lead to. Of a layer, only its state is followed."""
    device = get_device()
    seen = set(map(id, [device, device.kernels, *avoiding]))
    found, pending = set(), list(roots)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found.add(storage_id(value))
        elif isinstance(value, Stateful):
            pending.append(value.state)
        elif not isinstance(value, _LEAD_EVERYWHERE):
            pending += gc.get_referents(value)
    return found
