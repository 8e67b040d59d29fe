"""What the attention layers of one forward pass share. T counts tokens and B requests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from vllm_npu_spec.cache.block_tables import CacheGroup
from vllm_npu_spec.cache.context_parallel import Shard
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops.graph_params import GraphParams
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.span import Bounds, Layout, Span
from vllm_npu_spec.state.batch import Batch

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class Paging:
    """How positions map to cache slots."""

    block_size: int
    max_len: int
    shard: Shard

    def slot_mapping(self, block_table: Tensor, segment: Tensor, positions: Tensor) -> Tensor:
        """-1 for a token that must not be stored: padding, past the limit, or another rank's."""
        local = self.shard.local_index(positions)
        blocks = block_table[segment, local // self.block_size]
        stored = (blocks > 0) & (positions < self.max_len)
        if self.shard.size > 1:
            stored &= positions % self.shard.size == self.shard.rank
        return torch.where(stored, blocks * self.block_size + local % self.block_size, -1).int()


@dataclass(frozen=True)
class Metadata:
    """Of one pass and one cache group. It is derived inside the step, so a replay needs none."""

    positions: Tensor  # [T] int64, clamped below `max_len`
    slot_mapping: Tensor  # [T] int32
    span: Span  # all requests, with all keys that the group holds
    shard: Shard
    num_paged: int  # the leading requests that `paged` serves
    served: Span  # those requests, with the keys that `paged` covers
    # Under context parallelism: `paged` covers only what precedes this pass's tokens.
    history_only: bool
    # [T] bool, under context parallelism: this rank has none of the keys that `paged` covers.
    keyless: Tensor | None
    batch: Batch
    # In a head's later passes: its first, and [B] the token there that each request goes on from.
    first_pass: "tuple[Metadata, Tensor] | None" = None
    other_groups: "Mapping[CacheGroup, Metadata]" = field(default_factory=dict)
    _plans: dict[str, Any] = field(default_factory=dict, init=False)

    def of(self, group: CacheGroup) -> "Metadata":
        """A pass gets the metadata of its model's first group, which leads to the others'."""
        return self.other_groups.get(group, self)

    @cached_property
    def paged(self) -> PagedAttention:
        """Planned on first use, as some models have no layer that needs it."""
        return get_device().kernels.plan_attention(self.served)

    @cached_property
    def latent_paged(self) -> PagedAttention:
        return get_device().kernels.plan_attention(self.served, latent=True)

    def shared(self, name: str, make: Callable[[], Plan]) -> Plan:
        """A plan for this pass: the first layer to ask makes it, and the others reuse it."""
        if name not in self._plans:
            self._plans[name] = make()
        return self._plans[name]

    @classmethod
    def derive(
        cls,
        batch: Batch,
        paging: Paging,
        group: CacheGroup,
        layout: Layout,
        start: Tensor,
        ends: Bounds,
        num_paged: int,
        graph_params: GraphParams | None,
    ) -> "Metadata":
        """`start` [B] is the position of each request's first token, and `ends` its KV length."""
        block_table = group.table[batch.idx_mapping]
        positions = start[layout.segment] + layout.offset
        span = Span(layout, block_table, (start + layout.lens).int(), ends, graph_params)
        span = group.readable(span, start)
        served, history_only, keyless = span.head(num_paged), False, None
        if paging.shard.size > 1 and num_paged:
            served, keyless = paging.shard.local_span(served)
            history_only = not served.causal
        return cls(
            positions=positions.clamp(max=paging.max_len - 1),
            slot_mapping=paging.slot_mapping(block_table, layout.segment, positions),
            span=span,
            shard=paging.shard,
            num_paged=num_paged,
            served=served,
            history_only=history_only,
            keyless=keyless,
            batch=batch,
        )
