"""One model's state: the metadata of each pass over it, and the commit after acceptance."""

from dataclasses import replace
from functools import cached_property

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.block_tables import CacheGroup
from vllm_npu_spec.cache.context_parallel import Shard
from vllm_npu_spec.cache.declarations import stateful_layers
from vllm_npu_spec.cache.metadata import Metadata, Paging
from vllm_npu_spec.ops.graph_params import Role, RoleParams
from vllm_npu_spec.ops.span import Bounds, Layout
from vllm_npu_spec.state.batch import Batch


class ModelState:
    """The role picks the graph params, so no caller can mix up the target's and the draft's."""

    def __init__(self, model: VllmModule, role: Role, config: VllmConfig) -> None:
        self.role, self.config = role, config
        self.shard = Shard(get_dcp_group().rank_in_group, get_dcp_group().world_size)
        self.layers = stateful_layers(model)
        layers = self.layers.values()
        self.max_decode_query = min(layer.max_decode_query for layer in layers)
        self.costliest_history = max(layer.costliest_history for layer in layers) * self.shard.size
        self.spans_segments = all(layer.spans_segments for layer in layers)

    def metadata(
        self, batch: Batch, layout: Layout, start: Tensor, ends: Bounds, graph_params: RoleParams
    ) -> Metadata:
        """`start` [B] is the position of each request's first token, and `ends` its KV length."""
        # A batch is ordered so that the requests which the layers take as decodes come first.
        longest = max(1, self.max_decode_query - ends.slack)
        short = sum(n <= longest for n in layout.host_lens[batch.num_decodes :])
        num_paged, own_params = batch.num_decodes + short, graph_params.get(self.role)

        def derive(group: CacheGroup) -> Metadata:
            paging = Paging(group.block_size, self.config.model_config.max_model_len, self.shard)
            meta = Metadata.derive(batch, paging, group, layout, start, ends, num_paged, own_params)
            if layout is batch.layout:
                return meta
            # This pass reaches past a segment, where a prompt's next segment stores the real keys.
            beyond = meta.positions >= batch.store_until[layout.segment]
            return replace(meta, slot_mapping=meta.slot_mapping.masked_fill(beyond, -1))

        first, *others = self._groups
        return replace(derive(first), other_groups={group: derive(group) for group in others})

    @cached_property
    def _groups(self) -> list[CacheGroup]:
        """The cache assigns them once both models are loaded."""
        return list(dict.fromkeys(layer.group for layer in self.layers.values() if layer.pages))

    def clear_row(self, row: int) -> None:
        for layer in self.layers.values():
            for name in layer.per_row:
                layer.state[name][row].zero_()

    def commit(self, meta: Metadata, last: Tensor) -> None:
        for layer in self.layers.values():
            layer.commit(meta, last)
