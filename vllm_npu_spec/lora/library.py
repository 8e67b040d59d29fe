"""The adapters in host memory, and which of them the device's slots hold."""

import hashlib
from dataclasses import dataclass
from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.lora.reading import read_adapter
from vllm_npu_spec.lora.slots import NO_ADAPTER, Adapter, Slots
from vllm_npu_spec.ranks import from_all_ranks, on_all_ranks

Key = tuple[str, str]  # name and path, by which vLLM's prefix cache tells adapters apart


@dataclass
class Loaded:
    id: int
    adapter: Adapter
    is_pinned: bool = False


class Library:
    has_changed = False  # Blocks may be cached under a key whose weights are no longer the same.

    def __init__(self, config: VllmConfig, target: VllmModule, slots: Slots) -> None:
        self.config, self.target, self.slots = config, target, slots
        self._loaded: dict[Key, Loaded] = {}  # Both from the least recently used.
        self._slots: dict[Key, int] = {}
        self._unwritten: dict[Key, Adapter] = {}  # until a step, as the device may be asleep
        self._users: dict[int, Key] = {}  # by row
        self._digests: dict[Key, list[str]] = {}  # of each rank's share

    def add(self, request: LoRARequest) -> bool:
        key = request.lora_name, request.lora_path
        try:
            read = partial(read_adapter, request, self.config, self.target, self.slots)
            adapter = on_all_ranks(read)
            self._note(key, from_all_ranks(_digest(adapter)))
        except ValueError as error:
            raise ValueError(
                f"Cannot load the adapter {key[0]} from {key[1]!r}. {error}"
            ) from error
        old = self._loaded.pop(key, None)
        self._loaded[key] = Loaded(request.lora_int_id, adapter, bool(old and old.is_pinned))
        if key in self._slots:
            self._unwritten[key] = adapter
        spare = [each for each, x in self._loaded.items() if each != key and not x.is_pinned]
        for each in spare[: max(0, len(self._loaded) - self.config.lora_config.max_cpu_loras)]:
            del self._loaded[each]
        return True

    def remove(self, lora_id: int) -> bool:
        """Its running requests finish with it."""
        keys = [key for key, loaded in self._loaded.items() if loaded.id == lora_id]
        for key in keys:
            del self._loaded[key]
        return bool(keys)

    def pin(self, lora_id: int) -> bool:
        found = [loaded for loaded in self._loaded.values() if loaded.id == lora_id]
        for loaded in found:
            loaded.is_pinned = True
        return bool(found)

    def ids(self) -> set[int]:
        return {loaded.id for loaded in self._loaded.values()}

    def admit(self, row: int, request: LoRARequest | None) -> None:
        """After a ValueError, the row has the base model."""
        self.slots.of_row[row].fill_(NO_ADAPTER)
        if request is None:
            return
        key = request.lora_name, request.lora_path
        try:
            if request.load_inplace or not (key in self._loaded or key in self._users.values()):
                self.add(request)
            slot = self._slot_for(key)
        except ValueError:
            self._digests[key] = []  # Its first step caches the base model's blocks.
            raise
        self._users[row] = key
        self.slots.of_row[row].fill_(slot)

    def release(self, row: int) -> None:
        self._users.pop(row, None)

    def write(self) -> None:
        while self._unwritten:
            key, adapter = self._unwritten.popitem()
            self.slots.fill(self._slots[key], adapter)

    def _slot_for(self, key: Key) -> int:
        if key in self._loaded:
            self._loaded[key] = self._loaded.pop(key)
        if key in self._slots:
            slot = self._slots.pop(key)
        else:
            slot = len(self._slots)
            if (
                slot == self.slots.count
            ):  # The scheduler runs no more adapters than there are slots.
                idle = next(each for each in self._slots if each not in self._users.values())
                slot = self._slots.pop(idle)
                self._unwritten.pop(idle, None)
            self._unwritten[key] = self._loaded[key].adapter
        self._slots[key] = slot
        return slot

    def _note(self, key: Key, digests: list[str]) -> None:
        if self._digests.setdefault(key, digests) == digests:
            return
        if self.config.kv_transfer_config:
            raise ValueError(
                "Peers may hold blocks of its earlier weights. Load it under another name."
            )
        self._digests[key], self.has_changed = digests, True


def _digest(adapter: Adapter) -> str:
    digest = hashlib.sha256()
    for name, pair in sorted(adapter.items()):
        digest.update(name.encode())
        for x in pair:
            digest.update(x.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
