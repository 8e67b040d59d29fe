"""What the NPU and CUDA share, as `torch.npu` mirrors `torch.cuda`."""

import gc
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger

GIB = 1 << 30


class CardInUse(ValueError):
    """Other processes hold memory that the engine was told to use."""


class Accelerator(Device):
    max_graph_requests = 128
    max_graph_tokens = 512
    _free_at_start: int | None = None
    _pool: Any = None

    @property
    @abstractmethod
    def api(self) -> Any:
        """The device's module in torch."""

    def open(self, index: int) -> None:
        self.api.set_device(index)
        self.torch_device = torch.empty(0, device=self.binding.device_type).device
        if self._free_at_start is None:
            self._free_at_start = self.api.mem_get_info()[0]

    def card_index(self) -> int:
        return self.api.current_device()

    def chip_name(self) -> str:
        return self.api.get_device_name(self.api.current_device())

    def synchronize(self) -> None:
        self.api.synchronize()

    def used_bytes(self) -> int:
        """Since `open`, as the driver sees it: graphs and collectives allocate outside torch."""
        self.synchronize()
        gc.collect()
        self.api.empty_cache()
        return self._free_at_start - self.api.mem_get_info()[0]

    def kv_cache_bytes(self, profile_run: Callable[[], object], share: float, need: range) -> int:
        assert self._free_at_start is not None
        free, total = self._free_at_start, self.api.mem_get_info()[1]
        if (allowed := int(total * share)) > free:
            raise CardInUse(
                f"Only {free / GIB:.2f} of the card's {total / GIB:.2f} GiB were free at start-up, "
                f"less than the share of {share:g} ({allowed / GIB:.2f} GiB). Stop the other "
                f"processes on it, or set --gpu-memory-utilization {100 * free // total / 100}."
            )
        weights = self.used_bytes()
        self.api.reset_peak_memory_stats()
        allocated = self.api.memory_allocated()
        logger.info("Measuring the memory of the largest step.")
        graphs = profile_run()
        activations = self.api.max_memory_allocated() - allocated
        resident = self.used_bytes()
        del graphs
        self.release_graphs()
        logger.info(
            "Of %.2f GiB, weights and request state take %.2f, graphs %.2f and activations %.2f.",
            *(size / GIB for size in (allowed, weights, resident - weights, activations)),
        )
        return allowed - resident - activations

    def _staging(self, like: Tensor) -> Tensor:
        """Pinned memory. Torch's host allocator reuses it only once its copy has finished."""
        pinned = self.torch_device.type != "cpu"
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=pinned)

    def copy_in(self, target: Tensor, source: np.ndarray) -> None:
        staging = self._staging(target)
        staging.numpy()[...] = source
        target.copy_(staging, non_blocking=True)

    def copy_out(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [self._staging(tensor).copy_(tensor, non_blocking=True) for tensor in tensors]
        done = self.api.Event()
        done.record()

        def wait() -> list[np.ndarray]:
            done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        start, end = (self.api.Event(enable_timing=True) for _ in range(2))
        start.record()

        def stop() -> Callable[[], float]:
            end.record()
            return lambda: start.elapsed_time(end) / 1000

        return stop

    @property
    def graph_pool(self) -> Any:
        """All graphs share one memory pool, since only one runs at a time."""
        if self._pool is None:
            self._pool = self.api.graph_pool_handle()
        return self._pool

    def release_graphs(self) -> None:
        self._pool = None
        gc.collect()
        self.api.empty_cache()
