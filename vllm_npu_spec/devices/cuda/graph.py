"""CUDA graphs. Attention reads its lengths on the device, so a replay has nothing to renew."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from vllm_npu_spec.devices.graph import Graph, Result
from vllm_npu_spec.ops.graph_params import RoleParams


class CudaGraph(Graph):
    def __init__(self, graph_params: RoleParams, pool: Any) -> None:
        super().__init__(graph_params)
        self._graph, self._pool = torch.cuda.CUDAGraph(), pool

    def capture(self, work: Callable[[RoleParams], Result]) -> Result:
        # Triton compiles, and cuBLAS and NCCL set themselves up, on first use.
        work({role: replace(each, warm_up=True) for role, each in self.graph_params.items()})
        collecting = gc.isenabled()
        gc.disable()  # Collecting a dropped graph would free it, which breaks a capture.
        try:
            # NCCL's watchdog thread polls events, which the default mode forbids to all threads.
            with torch.cuda.graph(self._graph, self._pool, capture_error_mode="thread_local"):
                return work(self.graph_params)
        finally:
            if collecting:
                gc.enable()

    def replay(self) -> None:
        self._graph.replay()
