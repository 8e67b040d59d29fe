"""Puts the model in place of `torch.npu`, whose own calls need a driver."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from vllm_npu_spec.tools.sim import graphs, streams
from vllm_npu_spec.tools.sim.errors import SimError, require
from vllm_npu_spec.tools.sim.memory import MEMORY, Memory
from vllm_npu_spec.tools.sim.state import STATE

_STREAMS = (
    *("Stream", "Event", "stream", "current_stream", "default_stream", "set_stream"),
    *("synchronize", "is_current_stream_capturing"),
)
_GRAPHS = (
    *("NPUGraph", "ExternalEvent", "graph", "graph_pool_handle"),
    *("graph_task_group_begin", "graph_task_group_end"),
    *("graph_task_update_begin", "graph_task_update_end"),
)


def device_count() -> int:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return 8 if visible is None else len([word for word in visible.split(",") if word.strip()])


def set_device(device: Any) -> None:
    # The tensors' device is the CPU here, so any device type passes.
    index = device if isinstance(device, int) else torch.device(device).index or 0
    require(0 <= index < device_count(), f"no NPU {index}: {device_count()} are visible", SimError)
    if STATE.device is None:
        MEMORY.start()
    STATE.device = index


def get_device_name(device_name: object = None) -> str:
    if device_name is None:  # given an index, the wheel's does not initialise the device
        STATE.require_device()
    return os.environ.get("NPU_SIM_CHIP", "Ascend910B3")


def get_device_properties(device_name: object = None) -> SimpleNamespace:
    """The wheel's initialises the process's current device, even when it is given an index."""
    if STATE.device is None:
        set_device(0)
    return SimpleNamespace(name=get_device_name(), total_memory=MEMORY.total())


def empty_cache() -> None:
    """Nothing is cached. The wheel's does not initialise the device either."""


def _once_set(function: Callable, before: object) -> Callable:
    """vLLM calls `torch.accelerator` in processes that never take a device."""
    return lambda *args, **kwargs: before if STATE.device is None else function()


def memory_functions(memory: Memory) -> tuple[dict, dict]:
    """What `torch.npu` and `torch.accelerator` answer from a model of the memory."""
    sizes = {
        "memory_allocated": memory.allocated,
        "memory_reserved": memory.reserved,
        "max_memory_allocated": memory.peak,
        "max_memory_reserved": memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
    }
    npu = {**sizes, "memory_stats": memory.stats, "mem_get_info": memory.free_and_total}
    return npu, {
        **{name: _once_set(function, 0) for name, function in sizes.items()},
        "memory_stats": _once_set(memory.stats, {}),
        "get_memory_info": _once_set(memory.free_and_total, (memory.total(), memory.total())),
    }


def patch_torch() -> None:
    npu_memory, accelerator_memory = memory_functions(MEMORY)
    npu = {
        **{name: getattr(streams, name) for name in _STREAMS},
        **{name: getattr(graphs, name) for name in _GRAPHS},
        **npu_memory,
        "device_count": device_count,
        "set_device": set_device,
        "current_device": STATE.require_device,
        "is_available": lambda: device_count() > 0,
        "is_initialized": lambda: STATE.device is not None,
        "get_device_name": get_device_name,
        "get_device_properties": get_device_properties,
        "empty_cache": empty_cache,
        "manual_seed": torch.default_generator.manual_seed,
        "manual_seed_all": torch.default_generator.manual_seed,
        "config": SimpleNamespace(allow_internal_format=False),
    }
    accelerator = {
        **accelerator_memory,
        "synchronize": _once_set(streams.synchronize, None),
        "current_device_index": lambda: STATE.device or 0,
        "current_stream": streams.current_stream,
        "set_device_index": set_device,
        "device_count": device_count,
        "empty_cache": empty_cache,
        "empty_host_cache": empty_cache,
    }
    vars(torch.get_device_module("npu")).update(npu)
    vars(torch.accelerator).update(accelerator)
