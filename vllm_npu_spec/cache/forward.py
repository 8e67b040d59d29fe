"""One forward pass of a model over its state."""

import inspect
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.cache.model_state import ModelState
from vllm_npu_spec.ops import flat
from vllm_npu_spec.ops.graph_params import Role
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.media import Media
from vllm_npu_spec.state.rows import Rows


class Forward:
    def __init__(self, model: VllmModule, role: Role, config: VllmConfig, rows: Rows) -> None:
        self.model, self.config, self.rows = model, config, rows
        self.state, self._is_target = ModelState(model, role, config), role == "target"
        self.has_mrope = any(isinstance(x, MRotaryEmbedding) for x in model.modules())
        # vLLM's runner always passes this to a target, so a few models have no default for it.
        takes = inspect.signature(model.forward).parameters
        self._unused = dict.fromkeys(takes.keys() & {"intermediate_tensors"})

    def tokens(self, batch: Batch, meta: Metadata, ahead: int = 0) -> Tensor:
        """[T]: the rows' tokens at the pass's positions, or `ahead` of them."""
        positions = meta.positions + ahead if ahead else meta.positions
        return flat.read(self.rows.tokens, batch.idx_mapping[meta.span.layout.segment], positions)

    def __call__(self, meta: Metadata, input_ids: Tensor, **inputs: Tensor) -> Any:
        media = meta.batch.media if meta.span.layout is meta.batch.layout else None
        with override_forward_context(create_forward_context(meta, self.config)):
            if pictures := media and (media.own if self._is_target else media.ahead):
                inputs["inputs_embeds"] = self.model.embed_input_ids(
                    input_ids, multimodal_embeddings=pictures.rows, is_multimodal=pictures.mask
                )
            positions = self._rotary_positions(meta, media)
            return self.model(input_ids=input_ids, positions=positions, **self._unused, **inputs)

    def _rotary_positions(self, meta: Metadata, media: Media | None) -> Tensor:
        """[T] for text, whose three axes agree under M-RoPE. [3, T] in a step with pictures."""
        if not self.has_mrope or self.rows.rotary_offset is None:
            return meta.positions
        rows = meta.batch.idx_mapping[meta.span.layout.segment]
        text = meta.positions + self.rows.rotary_offset[rows]
        if media is None or media.rotary is None:
            return text
        return torch.cat([text[: -media.rotary.shape[1]].expand(3, -1), media.rotary], 1)
