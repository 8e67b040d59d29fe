"""The CPU device."""

import math
import platform
import time
from collections.abc import Callable, Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from vllm_npu_spec.devices.ascend.limits import MAX_DECODE_ROWS
from vllm_npu_spec.devices.graph import Graph
from vllm_npu_spec.devices.interface import Binding, Device
from vllm_npu_spec.log import logger
from vllm_npu_spec.ops.graph_params import RoleParams

DEFAULT_CACHE_BYTES = 2 << 30


class CpuDevice(Device):
    name = "cpu"
    binding = Binding("cpu", "CPU", "gloo")
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    block_size = 32
    block_sizes = (8, 16, 32, 64, 128, 256)
    max_decode_rows = MAX_DECODE_ROWS  # Ascend's, so that what starts here starts there too
    max_graph_requests = 8

    @property
    def auto_dtypes(self) -> tuple[torch.dtype, ...]:
        """Most CPUs emulate half precision, at several times the cost of float32."""
        return (torch.float32,)

    def load(self) -> None:
        if torch.accelerator.current_accelerator() is None:
            raise RuntimeError(
                f"torch {torch.__version__} is a CPU-only build, on which vLLM's model loader "
                "fails. Install the default build of the same version, which also runs on a CPU."
            )

    def open(self, index: int) -> None:
        logger.info_once("Loading the CPU kernels. The first start compiles them, in about 20 s.")
        from vllm_npu_spec.devices.cpu.kernels import CpuKernels

        self.torch_device = torch.device("cpu")
        self.kernels = CpuKernels()
        self._pool: dict[tuple[int, int], torch.UntypedStorage] = {}

    def chip_name(self) -> str:
        return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"

    def synchronize(self) -> None:
        """Work on the CPU is done when its call returns."""

    def used_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def kv_cache_bytes(self, profile_run: Callable[[], object], share: float, need: range) -> int:
        """A modest amount: this memory is shared with everything else on the machine."""
        wanted = max(need.start, min(need.stop, DEFAULT_CACHE_BYTES))
        return min(wanted, psutil.virtual_memory().available // 2)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """NumPy's zeros take no memory until they are written."""
        raw = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
        return torch.from_numpy(raw).view(dtype).view(*shape)

    def copy_in(self, target: Tensor, source: np.ndarray) -> None:
        target.numpy()[...] = source

    def copy_out(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [tensor.numpy().copy() for tensor in tensors]
        return lambda: copies

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        start = time.perf_counter()

        def stop() -> Callable[[], float]:
            seconds = time.perf_counter() - start
            return lambda: seconds

        return stop

    def new_graph(self, params: RoleParams) -> Graph:
        from vllm_npu_spec.devices.cpu.graph import CpuGraph

        return CpuGraph(params, self._pool)

    def release_graphs(self) -> None:
        self._pool = {}
