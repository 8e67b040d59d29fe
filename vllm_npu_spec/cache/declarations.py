"""What a layer keeps between steps. It declares that here, and the cache allocates it."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.block_tables import CacheGroup
from vllm_npu_spec.cache.metadata import Metadata


class PagedTensor(NamedTuple):
    """An entry for each token: a tensor [blocks, block size, heads, width]."""

    name: str
    heads: int
    width: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """For one token."""
        return self.heads * self.width * self.dtype.itemsize


class Pages(NamedTuple):
    tensors: tuple[PagedTensor, ...]
    window: int | None = None  # The layer reads only the last so many tokens.
    replicated: bool = False  # All tensor-parallel ranks hold the same.
    any_group: bool = False  # It shares no plan with its model's other layers, so it may be apart.


class PerRow(NamedTuple):
    """One value for each request: a tensor [rows, *shape], with the padding row last.

    A request finds zeros there, also when it comes back after a preemption, or else a snapshot.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype


class Stateful:
    """A module with a `layer_name`, or the `impl` of one."""

    pages: Pages | None = None
    per_row: Mapping[str, PerRow] = {}
    state: dict[str, Tensor]  # all of those, by name, while the cache is allocated
    group: CacheGroup  # of a layer with pages

    max_decode_query = sys.maxsize  # Longer queries do not take `Metadata.paged`.
    costliest_history = 0  # A prefill's memory grows with the tokens before it, up to so many.
    spans_segments = True  # A chunk of a prompt may take several segments of one graph.

    def snapshot_parts(self) -> list[Tensor]:
        """Views [rows, heads, ...] of what stands after a prompt's chunk. The rest may be zeros."""
        return []

    def commit(self, meta: Metadata, last: Tensor) -> None:
        """After acceptance, in the graph. `last` [B] is the offset of the last token that stands.

        Pages need nothing: a later pass overwrites the entries of rejected tokens.
        """


def stateful_layers(model: VllmModule) -> dict[str, Stateful]:
    candidates = ((module, getattr(module, "impl", module)) for module in model.modules())
    return {module.layer_name: layer for module, layer in candidates if isinstance(layer, Stateful)}
