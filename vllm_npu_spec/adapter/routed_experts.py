"""Hand each token's experts to vLLM, which keeps them for cached prefixes and returns them."""

from collections import deque
from collections.abc import Callable
from functools import cache
from threading import RLock
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_npu_spec.runner.result import StepResult


class Source(nn.Module):
    """Tells vLLM of a layer that routes. Its own capture would cost launches in each."""

    capture_fn = None

    def __init__(self, layer_id: int) -> None:
        super().__init__()
        self.layer_id = layer_id


class RoutedExperts:
    def __init__(self, config: VllmConfig, target: nn.Module, planned: KVCacheConfig) -> None:
        layers = [x.layer_id for x in target.modules() if isinstance(x, MoERunner)]
        self.connector = get_aux_output_connector(nn.ModuleList(map(Source, layers)), config)
        self.connector.initialize_output_storage(planned)
        is_compact, model = config.aux_output_config.compact_layers, config.model_config
        self._depth = len(layers) if is_compact else model.get_total_num_hidden_layers()
        self._places = list(range(len(layers))) if is_compact else layers
        self._dtype = np.uint8 if model.get_num_experts() <= 256 else np.uint16
        self._unread: deque[Callable[[], Any]] = deque()
        self._generation, self._lock = 0, RLock()

    def begin_step(self, metadata: Any) -> None:
        if metadata and metadata.generation != self._generation:
            self._generation = metadata.generation  # vLLM wants no step in flight at a reset.
            for read in list(self._unread):
                read()
        self.connector.begin_step(metadata)

    def reader(self, result: StepResult) -> Callable[[], Any] | None:
        """For the step's `aux_output_connector_output`, on the one rank that returns it."""
        nothing = np.zeros(len(result.request_ids) + 1, int)
        pending = self.connector.prepare_output(
            SimpleNamespace(
                req_ids=result.request_ids, query_start_loc_np=nothing, num_computed_tokens_np=None
            )
        )
        if pending is None:
            return None

        @cache
        def process() -> Any:
            starts, routes = zip(*result.routes(), strict=True)
            pending.token_starts, pending.num_rejected = np.array(starts), nothing[1:]
            pending.query_start_loc = np.cumsum([0, *map(len, routes)])
            decodes = len(starts) - len(result.chunks)
            pending.num_sampled = np.array([True] * decodes + result.finishes_prompt)
            shape = pending.query_start_loc[-1], self._depth, routes[0].shape[2]
            pending.routed_experts = np.zeros(shape, self._dtype)
            pending.routed_experts[:, self._places] = np.concatenate(routes)
            self._unread.popleft()
            return pending.process_output()

        def read() -> Any:
            with self._lock:
                return process()

        self._unread.append(read)
        return read
