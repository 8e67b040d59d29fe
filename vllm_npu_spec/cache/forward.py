"""One forward pass of a model over its state."""

import inspect
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.cache.model_state import ModelState
from vllm_npu_spec.ops import flat
from vllm_npu_spec.ops.graph_params import Role
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class Forward:
    def __init__(self, model: VllmModule, role: Role, config: VllmConfig, rows: Rows) -> None:
        self.model, self.config, self.rows = model, config, rows
        self.state = ModelState(model, role, config)
        # vLLM's runner always passes this to a target, so a few models have no default for it.
        takes = inspect.signature(model.forward).parameters
        self._unused = dict.fromkeys(takes.keys() & {"intermediate_tensors"})

    def tokens(self, batch: Batch, meta: Metadata, ahead: int = 0) -> Tensor:
        """[T]: the rows' tokens at the pass's positions, or `ahead` of them."""
        positions = meta.positions + ahead if ahead else meta.positions
        return flat.read(self.rows.tokens, batch.idx_mapping[meta.span.layout.segment], positions)

    def __call__(self, meta: Metadata, input_ids: Tensor, **inputs: Tensor) -> Any:
        with override_forward_context(create_forward_context(meta, self.config)):
            return self.model(
                input_ids=input_ids, positions=meta.positions, **self._unused, **inputs
            )
