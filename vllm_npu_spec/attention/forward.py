"""One forward pass of a model over the paged cache."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.forward_context import create_forward_context, override_forward_context

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.attention.cache import attention_layers
from vllm_npu_spec.attention.context_parallel import Shard
from vllm_npu_spec.attention.gqa import GqaBackend
from vllm_npu_spec.attention.metadata import Metadata, Paging
from vllm_npu_spec.attention.mla import HISTORY_CHUNK, LatentAttention
from vllm_npu_spec.devices import lookup
from vllm_npu_spec.devices.graph import Role, RoleParams
from vllm_npu_spec.devices.span import Bounds, Layout
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class Forward:
    """A model in its role. The role picks the graph params, so no caller can mix them up."""

    def __init__(self, model: VllmModule, role: Role, config: VllmConfig, rows: Rows) -> None:
        self.model, self.role, self.config, self.rows = model, role, config, rows
        self.shard = Shard(get_dcp_group().rank_in_group, get_dcp_group().world_size)
        latent = isinstance(attention_layers(model)[0], LatentAttention)
        self.max_decode_query = (LatentAttention if latent else GqaBackend).max_decode_query
        # A prefill's memory grows with the tokens before it, up to so many.
        self.costliest_history = 2 * HISTORY_CHUNK * self.shard.size if latent else 0

    def describe(
        self, batch: Batch, layout: Layout, start: Tensor, ends: Bounds, params: RoleParams
    ) -> Metadata:
        """`start` [B] is the position of each request's first token, and `ends` its KV length."""
        block_size, max_len = (
            self.config.cache_config.block_size,
            self.config.model_config.max_model_len,
        )
        # A batch is ordered so that the requests which the backend takes as decodes come first.
        longest = max(1, self.max_decode_query - ends.slack)
        short = sum(n <= longest for n in layout.host_lens[batch.num_decodes :])
        meta = Metadata.derive(
            Paging(block_size, max_len, self.shard),
            self.rows.block_table[batch.rows],
            layout,
            start,
            ends,
            num_paged=batch.num_decodes + short,
            params=params.get(self.role),
        )
        if layout is batch.layout:
            return meta
        # This pass reaches past the slots, where the next slot of a prompt stores the real keys.
        beyond = meta.positions >= batch.field("stop")[layout.owner]
        return replace(meta, slots=meta.slots.masked_fill(beyond, -1))

    def tokens(self, batch: Batch, meta: Metadata, ahead: int = 0) -> Tensor:
        """[T]: the rows' tokens at the pass's positions, or `ahead` of them."""
        positions = meta.positions + ahead if ahead else meta.positions
        return lookup.read(self.rows.tokens, batch.rows[meta.span.layout.owner], positions)

    def __call__(self, meta: Metadata, input_ids: Tensor, **inputs: Tensor) -> Any:
        with override_forward_context(create_forward_context(meta, self.config)):
            return self.model(input_ids=input_ids, positions=meta.positions, **inputs)
