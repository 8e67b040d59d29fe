"""The CUDA device. Importing this file neither initialises CUDA nor imports Triton."""

from importlib.util import find_spec
from typing import Any

import torch

from vllm_npu_spec.devices.accelerator import Accelerator
from vllm_npu_spec.devices.cuda.graph import CudaGraph
from vllm_npu_spec.devices.graph import Graph, RoleParams
from vllm_npu_spec.devices.interface import Binding

WAY_OUT = "or set VLLM_NPU_SPEC_DEVICE=cpu."


class CudaDevice(Accelerator):
    name = "cuda"
    binding = Binding("cuda", "CUDA", "nccl")
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    ray_resource = "GPU"
    block_size = 16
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

    def open(self, index: int) -> None:
        self.load()
        if index >= (count := self.api.device_count()):
            raise RuntimeError(
                f"This worker needs GPU {index}, but {count} are visible. Check `nvidia-smi`, "
                f"{self.visible_devices_variable} and the parallel sizes, {WAY_OUT}"
            )
        super().open(index)
        if not hasattr(self, "kernels"):
            from vllm_npu_spec.devices.cuda.kernels import CudaKernels

            self.kernels = CudaKernels(self.api.get_device_properties(index).multi_processor_count)

    def new_graph(self, params: RoleParams) -> Graph:
        return CudaGraph(params, self.graph_pool)
