"""The CUDA device. Importing this file neither initialises CUDA nor imports Triton."""

from importlib.util import find_spec
from typing import Any

import torch

from vllm_npu_spec.devices.accelerator import Accelerator
from vllm_npu_spec.devices.ascend.limits import MAX_DECODE_ROWS
from vllm_npu_spec.devices.cuda.graph import CudaGraph
from vllm_npu_spec.devices.cuda.ways import OFFERS
from vllm_npu_spec.devices.graph import Graph
from vllm_npu_spec.devices.interface import Binding
from vllm_npu_spec.ops.graph_params import RoleParams

WAY_OUT = "or set VLLM_NPU_SPEC_DEVICE=cpu."
OLDEST_CAPABILITY = (8, 0)  # Ampere: the first with bfloat16, and the oldest that Triton supports


class CudaDevice(Accelerator):
    name = "cuda"
    binding = Binding("cuda", "CUDA", "nccl")
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    ray_resource = "GPU"
    offers = OFFERS
    block_size = 16
    max_decode_rows = MAX_DECODE_ROWS  # Ascend's, so that what starts here starts there too
    block_sizes = (16, 32, 64, 128, 256)

    @property
    def api(self) -> Any:
        return torch.cuda

    def load(self) -> None:
        if torch.version.cuda is None:
            raise RuntimeError(
                f"torch {torch.__version__} was built without CUDA. Install a CUDA build of the "
                f"same version (PyPI's, on Linux), {WAY_OUT}"
            )
        if find_spec("triton") is None:
            raise RuntimeError(
                "The CUDA device needs Triton, which is not installed. Install the version of "
                f"'triton' that torch requires (3.6 or later), {WAY_OUT}"
            )

    def total_memory(self, index: int) -> int:
        """Through NVML, since a CUDA context would take memory, and not survive a fork."""
        from vllm.utils.import_utils import import_pynvml

        nvml = import_pynvml()
        nvml.nvmlInit()
        try:
            return int(nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByIndex(index)).total)
        finally:
            nvml.nvmlShutdown()

    def open(self, index: int) -> None:
        self.load()
        if index >= (count := self.api.device_count()):
            raise RuntimeError(
                f"This worker needs GPU {index}, but {count} are visible. Check `nvidia-smi`, "
                f"{self.visible_devices_variable} and the parallel sizes, {WAY_OUT}"
            )
        card = self.api.get_device_properties(index)
        if (card.major, card.minor) < OLDEST_CAPABILITY:
            raise RuntimeError(
                f"GPU {index} ({card.name}) has compute capability {card.major}.{card.minor}, but "
                "the plugin's Triton kernels and bfloat16 need 8.0. Pick an Ampere or later GPU "
                f"with {self.visible_devices_variable}, {WAY_OUT}"
            )
        super().open(index)
        if not hasattr(self, "kernels"):
            from vllm_npu_spec.devices.cuda.kernels import CudaKernels

            self.kernels = CudaKernels(card.multi_processor_count)

    def new_graph(self, params: RoleParams) -> Graph:
        return CudaGraph(params, self.graph_pool)
