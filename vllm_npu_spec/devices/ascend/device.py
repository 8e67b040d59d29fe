"""The Ascend device. Importing this file does not import torch_npu."""

import os
from collections.abc import Callable
from functools import cached_property
from multiprocessing import get_context
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm_npu_spec.devices.accelerator import Accelerator
from vllm_npu_spec.devices.ascend import binding, limits, stack, versions
from vllm_npu_spec.devices.ascend.ways import OFFERS
from vllm_npu_spec.devices.graph import Graph
from vllm_npu_spec.devices.interface import ModelShape
from vllm_npu_spec.ops.graph_params import RoleParams


def _card_memory() -> int:
    return torch.npu.get_device_properties(0).total_memory  # type: ignore[attr-defined]


class AscendDevice(Accelerator):
    name = "npu"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    ray_resource = "NPU"
    offers = OFFERS
    block_size = limits.BLOCK_SIZE
    block_sizes = (limits.BLOCK_SIZE,)
    max_decode_rows = limits.MAX_DECODE_ROWS
    # Each graph takes a stream, and an event for each attention call; both are scarce.
    max_graph_requests = 64
    connectors: ClassVar = {"MooncakeConnector": {"mooncake_protocol": "ascend"}}
    transfer_alignment = 2 << 20

    def __init__(self) -> None:
        self.binding = binding.BINDING
        self.dtypes = (torch.bfloat16, torch.float16, *self.binding.more_dtypes)

    @property
    def api(self) -> Any:
        return torch.npu  # type: ignore[attr-defined]

    def load(self) -> None:
        stack.load()

    def versions(self) -> dict[str, str]:
        return versions.versions() | dict(self.binding.facts)

    def total_memory(self, index: int) -> int:
        """A host's cards are alike. Asking initialises one, so a child process does it."""
        self.load()
        if self.api.is_initialized():
            return _card_memory()
        with get_context("fork").Pool(1) as child:
            return child.apply_async(_card_memory).get(timeout=60)

    def usable_length(self, max_len: int) -> int:
        return min(max_len, limits.MAX_LEN) if max_len <= limits.MAX_CONTEXT else max_len

    def check_model(self, shape: ModelShape) -> None:
        limits.check_model(shape)

    def overlap_obstacle(self, shape: ModelShape, rows: int, slack: int) -> str | None:
        return limits.overlap_obstacle(shape, rows, slack)

    def spare_blocks(self, segments: int, reread: int) -> int:
        """Attention wants as many blocks as its lengths add up to, with padding and headroom."""
        return (2 + 2 * limits.HEADROOM // limits.BLOCK_SIZE) * segments + reread

    def bind_cpus(self) -> None:
        os.environ.setdefault("CPU_AFFINITY_CONF", "1")  # torch-npu reads it as it opens a card.

    def open(self, index: int) -> None:
        self.load()
        from vllm_npu_spec.devices.ascend.kernels import AscendKernels

        if index >= (count := self.api.device_count()):
            raise RuntimeError(
                f"This worker needs NPU {index}, but {count} are visible. Check `npu-smi info`, "
                f"{self.visible_devices_variable} and the parallel sizes."
            )
        super().open(index)
        limits.check_chip(self.chip_name())
        if not hasattr(self, "kernels"):
            self.kernels = AscendKernels(self.torch_device)

    def restorer(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        from vllm_npu_spec.devices.ascend import int8

        return int8.cast_to_nz if int8.is_nz(weight) else super().restorer(weight)

    def profiler(self, config: Any, name: str, rank: int, options: dict[str, Any] | None) -> Any:
        from vllm_npu_spec.devices.ascend.profiler import AscendProfiler

        return AscendProfiler(config, name)

    @cached_property
    def _update_stream(self) -> Any:
        return self.api.Stream()

    def new_graph(self, params: RoleParams) -> Graph:
        from vllm_npu_spec.devices.ascend.graph import AclGraph

        return AclGraph(params, self.graph_pool, self._update_stream)
