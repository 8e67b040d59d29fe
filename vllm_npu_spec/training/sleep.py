"""Give the device's memory to a trainer, and take it back.

Memory returns at other addresses, so the graphs are captured again.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vllm_npu_spec.loading.refill import named_weights
from vllm_npu_spec.log import logger
from vllm_npu_spec.training.updates import Updates

WEIGHTS, CACHE = "weights", "kv_cache"


class Stowed(NamedTuple):
    views: list[Tensor]  # of the same values, and now empty
    restore: Callable[[Tensor], Tensor]
    shape: torch.Size
    values: np.ndarray | None  # its bytes


class Sleeper:
    allocate_pages: Callable[[], None]  # once the cache's size is known

    def __init__(self, updates: Updates) -> None:
        self.updates, self.launcher = updates, updates.launcher
        self.device, self.cache = self.launcher.device, self.launcher.step.cache
        self.asleep: set[str] = set()
        self._stowed: list[Stowed] = []

    def sleep(self, level: int = 1) -> None:
        self._check()
        self.updates.settle()
        self.updates.apply()
        dropped = self.lose_weights() if level >= 2 else set()
        self.discard((CACHE,))
        alike = defaultdict(list)
        for weight in self._weights():
            alike[place_of(weight)].append(weight)
        self._stowed = [self._stow(views, key not in dropped) for key, views in alike.items()]
        self.asleep.add(WEIGHTS)
        self.updates.is_asleep = True
        self.device.release_graphs()

    def discard(self, tags: Collection[str]) -> None:
        self._check()
        if CACHE in tags:
            self.device.synchronize()
            self.launcher.drop_graphs()
            self.launcher.stale_graphs = True
            self.cache.release()
            self.cache.release_rows()
            self.device.release_graphs()
            self.asleep.add(CACHE)

    def wake_up(self, tags: Collection[str] | None) -> None:
        started, waking = time.perf_counter(), self.asleep & set(tags or self.asleep)
        if WEIGHTS in waking:
            while self._stowed:
                self._unstow(self._stowed.pop())
            self.updates.is_asleep = False
            self.asleep.remove(WEIGHTS)
        if CACHE in waking:
            if WEIGHTS not in self.asleep:  # An update needs some room on the device.
                self.updates.settle()
            self.cache.allocate_rows()
            self.allocate_pages()
            self.asleep.remove(CACHE)
        # Ranks that share experts may be woken one by one. They capture before their first step.
        if waking and not (self.asleep or self.launcher.decisions.lockstep):
            with torch.inference_mode():
                self.launcher.capture_again()
        if waking:
            seconds = time.perf_counter() - started
            logger.info("Woke %s in %.2f s.", " and ".join(sorted(waking)), seconds)

    def lose_weights(self) -> set[tuple]:
        """Count the target's matrices as gone, and return their places.

        No trainer sends a separate drafter, or a vector that it keeps as a buffer, so those stay.
        """
        patterns = self.launcher.config.model_config.sleep_preserve_parameter_names
        target, kept = self.updates.models.target, set()
        matrices = defaultdict(list)
        for name, (shape, _) in self.updates.models.shapes[0].items():
            module, _, leaf = name.rpartition(".")
            if any(fnmatch(name, pattern) for pattern in patterns):
                kept.add(target.get_submodule(module))
            elif len(shape) > 1:
                matrices[target.get_submodule(module)].append(leaf)
        gone = matrices.keys() - kept
        self.updates.lost.update((layer, leaf) for layer in gone for leaf in matrices[layer])
        return {place_of(x) for layer in gone for x in _own_tensors(layer) if x.dim() > 1}

    def _check(self) -> None:
        if self.launcher.config.kv_transfer_config:
            raise ValueError(
                "vllm-npu-spec cannot sleep beside a KV connector, whose peers hold the cache's "
                "addresses. Call wake_up to resume."
            )

    def _weights(self) -> list[Tensor]:
        models, adapters = self.updates.models.modules, self.launcher.step.adapters
        found = [x for model in models for _, x in named_weights(model)]
        return found + (adapters.tensors() if adapters else [])

    def _stow(self, views: list[Tensor], keeps_values: bool) -> Stowed:
        weight, values = views[0].detach(), None
        if keeps_values:
            values = np.empty(weight.nbytes, np.uint8)
            torch.from_numpy(values).view(weight.dtype).view(weight.shape).copy_(weight)
        stowed = Stowed(views, self.device.restorer(weight), weight.shape, values)
        for view in views:
            view.data = weight.new_empty(0)
        return stowed

    def _unstow(self, stowed: Stowed) -> None:
        views, restore, shape, values = stowed
        weight = views[0].new_zeros(shape)
        if values is not None:
            weight.copy_(torch.from_numpy(values).view(weight.dtype).view(shape))
        weight = restore(weight)
        for view in views:
            view.data = weight


def place_of(weight: Tensor) -> tuple:
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def _own_tensors(layer: nn.Module) -> list[Tensor]:
    packed = getattr(layer, "packed", None)
    return [*layer.parameters(recurse=False), *(packed.tensors() if packed else ())]
