"""Device memory, modelled as the bytes of the CPU tensors made since `set_device` and still alive.

Host tensors count too, since the rig cannot tell them apart. Nothing is cached or fragmented, so
reserved equals allocated, and no allocation fails. The peak is a lower bound: the most that a
query has seen, or what is alive now plus the largest result of one kernel. Tensors are found
through the garbage collector, so a query is slow and misses what `gc.freeze` has set aside.
"""

import gc
import os

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_npu_spec.tools.sim.state import STATE


def _live_storages() -> dict[int, torch.UntypedStorage]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.Tensor)}
    with torch._C.DisableTorchFunction():
        storages = [
            tensor.untyped_storage()
            for tensor in objects
            if type(tensor) in kinds and tensor.is_cpu and torch._C._has_storage(tensor)
        ]
    return {storage._cdata: storage for storage in storages}


class Memory:
    def __init__(self) -> None:
        self._peak = 0
        self._older: dict[int, StorageWeakRef] = {}  # a weak reference keeps the id from reuse

    def start(self) -> None:
        self._older = {key: StorageWeakRef(storage) for key, storage in _live_storages().items()}

    def total(self) -> int:
        return int(os.environ.get("NPU_SIM_MEMORY_MB", "2048")) << 20

    def allocated(self, device: object = None) -> int:
        STATE.require_device()
        now = sum(s.nbytes() for key, s in _live_storages().items() if key not in self._older)
        self._peak = max(self._peak, now + STATE.largest_result)
        return now

    def reserved(self, device: object = None) -> int:
        return self.allocated()

    def peak(self, device: object = None) -> int:
        self.allocated()
        return self._peak

    def reset_peak(self, device: object = None) -> None:
        STATE.require_device()
        self._peak = STATE.largest_result = 0

    def free_and_total(self, device: object = None) -> tuple[int, int]:
        return max(self.total() - self.reserved(), 0), self.total()

    def stats(self, device: object = None) -> dict[str, int]:
        values = {"current": self.allocated(), "peak": self._peak}
        return {
            f"{kind}_bytes.all.{name}": value
            for kind in ("allocated", "reserved")
            for name, value in values.items()
        }


MEMORY = Memory()
