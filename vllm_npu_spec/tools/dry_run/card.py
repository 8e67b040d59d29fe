"""The card's memory: every meta storage, from the operator that makes it until it is freed.

What a capture allocates comes from its graph pool, which keeps its largest size while a graph
uses it. Fragmentation, CANN's own workspaces and HCCL's buffers are not modelled.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch._ops import OpOverload

from vllm_npu_spec.tools.dry_run.text import GIB
from vllm_npu_spec.tools.sim.errors import OutOfMemoryError
from vllm_npu_spec.tools.sim.memory import Memory
from vllm_npu_spec.tools.sim.state import STATE
from vllm_npu_spec.tools.sim.tensors import storage_id

_GRAIN = 512  # the caching allocator's


@dataclass
class _Pool:
    live: int = 0
    size: int = 0
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)

    @property
    def held(self) -> int:
        return self.size if self.graphs else self.live


@dataclass
class _Allocation:
    size: int
    purpose: str
    pool: _Pool | None
    storage: weakref.ref  # Its callback frees the allocation.


class Card(Memory):
    def __init__(self, total: int | None = None) -> None:
        super().__init__()
        self.purpose = "other"  # of what is being allocated
        self.high_water = 0  # of `reserved`
        self._total = total or super().total()
        self._live = self._unpooled = 0
        self._pools: dict[object, _Pool] = {}
        self._allocations: dict[int, _Allocation] = {}  # by storage

    def total(self) -> int:
        return self._total

    def allocated(self, device: object = None) -> int:
        return self._live

    def reserved(self, device: object = None) -> int:
        return self._unpooled + sum(pool.held for pool in self._pools.values())

    def reset_peak(self, device: object = None) -> None:
        self._peak = self._live

    def split(self) -> Counter[str]:
        """The reserved bytes by purpose."""
        sizes = Counter(graphs=self.reserved() - self._unpooled)
        for allocation in list(self._allocations.values()):
            if not allocation.pool:
                sizes[allocation.purpose] += allocation.size
        return +sizes

    def label(self, storages: Iterable[int], purpose: str) -> None:
        for key in storages:
            if allocation := self._allocations.get(key):
                allocation.purpose = purpose

    def allocate(self, tensor: torch.Tensor, op: OpOverload) -> None:
        storage = tensor.untyped_storage()
        key, size = storage_id(tensor), -(-storage.nbytes() // _GRAIN) * _GRAIN
        if not size or key in self._allocations:
            return
        pool = None
        if graph := STATE.capture:
            pool = self._pools.get(graph.pool()) or self._pools.setdefault(graph.pool(), _Pool())
            pool.graphs.add(graph)
        growth = max(pool.live + size - pool.size, 0) if pool else size
        if growth:
            if (used := self.reserved()) + growth > self._total:
                raise OutOfMemoryError(
                    f"out of memory: {op} needs {size / GIB:.2f} GiB for {list(tensor.shape)}, and "
                    f"{used / GIB:.2f} of the card's {self._total / GIB:.2f} GiB are in use"
                )
            self.high_water = max(self.high_water, used + growth)

        def free(_: weakref.ref) -> None:
            del self._allocations[key]
            self._change(-size, pool)

        self._allocations[key] = _Allocation(size, self.purpose, pool, weakref.ref(storage, free))
        self._change(size, pool)

    def _change(self, size: int, pool: _Pool | None) -> None:
        self._live += size
        self._peak = max(self._peak, self._live)
        if pool:
            pool.live += size
            pool.size = max(pool.size, pool.live)
        else:
            self._unpooled += size
