"""New weights for a running engine. Steps see all of an update or none of it.

An update gathers in host memory, and is applied once it has ended. Ranks that share experts apply
it before the same step.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from torch import Tensor, nn

from vllm_npu_spec.loading.inbox import Inbox
from vllm_npu_spec.loading.packing import Packer
from vllm_npu_spec.loading.refill import Part, parts_of, refill
from vllm_npu_spec.loading.rotation import misreads
from vllm_npu_spec.loading.unloaded import some_of
from vllm_npu_spec.models.registry import family_of
from vllm_npu_spec.ranks import from_all_ranks, on_all_ranks
from vllm_npu_spec.runner.assembly import Models
from vllm_npu_spec.runner.launcher import Launcher
from vllm_npu_spec.training.staging import can_stage_drafter, drafter_depends, stage

TARGET, DRAFTER = 0, 1  # in `Models.modules`
Weights = Iterable[tuple[str, Tensor]]


class Updates:
    def __init__(self, launcher: Launcher, models: Models) -> None:
        self.launcher, self.models, self.config = launcher, models, launcher.config
        self.path: str = self.config.model_config.model
        self.faults: dict[int, str] = {}  # by model: why it must not generate
        self.lost: set[tuple[nn.Module, str]] = set()  # parameters that a sleep has dropped
        self.is_asleep = self.is_bracketed = False
        self._inboxes: dict[int, tuple[Inbox, Packer]] = {}
        self._ready: list[tuple[int, list[Part], Packer]] = []
        self._partial: str | None = None  # why the open update cannot count as ended
        self._loaded_at = 0.0
        self.on_refill: Callable[[set[nn.Module]], None] = lambda layers: None

    def reload(self, weights: Weights | None, path: str | None) -> None:
        """After a ValueError, nothing has changed."""
        self.check_awake()
        if isinstance(weights, list) and not all(isinstance(x, Tensor) for _, x in weights):
            raise ValueError(
                "vLLM cannot pass tensors to an engine in another process. Use weights_path or a "
                "transport, or set VLLM_ENABLE_V1_MULTIPROCESSING=0."
            )
        if weights is not None:
            weights = family_of(self.config.model_config).as_stored(weights)
        path, with_drafter = path or self.path, weights is None and drafter_depends(self.config)
        try:
            staged = on_all_ranks(partial(self._stage, path, with_drafter, weights))
        except ValueError as error:
            source = path if weights is None else "the given tensors"
            raise ValueError(
                f"Cannot reload from {source}, so the weights stay. {error}"
            ) from error
        self._discard()
        self.path = path
        for index, twin in enumerate(staged.modules):
            parts = parts_of(self.models.modules[index], twin, self._shared_by(index))
            self._ready.append((index, parts, staged.packer))
        self._submit()

    def begin(self) -> None:
        """An update that only `finish` ends."""
        self.check_awake()
        self.apply()
        self._discard()
        self.is_bracketed = True

    def load(self, index: int, weights: Weights) -> object:
        """Any of a model's tensors, by a checkpoint's names."""
        self.check_awake()
        self.apply()
        with self.failing(index):
            self._partial, self._loaded_at = None, time.time()
            return self._inbox(index).load(family_of(self.config.model_config).as_stored(weights))

    def finish(self) -> None:
        """The update has ended. Weights that it did not bring keep their values."""
        for index, (inbox, packer) in sorted(self._inboxes.items()):
            if inbox.is_open:
                with self.failing(index):
                    parts = on_all_ranks(partial(self._complete, index))
                self._ready.append((index, parts, packer))
        self._partial, self.is_bracketed = None, False
        self._submit()

    def settle(self, ended_at: float = math.inf) -> None:
        """No call ends an update by `load_weights`. It ends once it is complete, or with a later
        sign from the trainer, such as a reset of the prefix cache.
        """
        is_open = any(inbox.is_open for inbox, _ in self._inboxes.values())
        if is_open and not (self.is_bracketed or self._ready):
            has_ended = from_all_ranks(ended_at > self._loaded_at)[0]
            if not (has_ended or self._partial):
                self._partial = next(filter(None, from_all_ranks(self._lacking())), None)
            if has_ended or not self._partial:
                with suppress(ValueError):  # It is in `faults`.
                    self.finish()

    def unfitness(self) -> str:
        """Why the weights must not generate, if they must not."""
        dropped = "The weights were dropped. Send new ones, or call reload_weights."
        return next(iter(self.faults.values()), self._partial or dropped * bool(self.lost))

    def apply(self) -> None:
        if not self._ready:
            return
        launcher, ready, self._ready = self.launcher, self._ready, []
        launcher.waiting_update = None
        launcher.device.synchronize()
        for index, parts, packer in ready:
            with self.failing(index):
                if index == DRAFTER and index in self._inboxes and self._inboxes[index][0].is_open:
                    on_all_ranks(self._inboxes[index][0].check_borrowed)
                launcher.has_new_weights = True
                # If this fails, some of them are old and some new.
                self.lost |= {
                    (own, name)
                    for part in parts
                    for own, new in part.items()
                    for name, weight in new.named_parameters(recurse=False)
                    if weight.dim() > 1
                }
                in_place = on_all_ranks(
                    partial(refill, parts, packer, launcher.device.torch_device)
                )
            launcher.stale_graphs |= not all(from_all_ranks(in_place))
            self.faults.pop(index, None)
            refilled = {own for part in parts for own in part}
            self.lost = {(own, name) for own, name in self.lost if own not in refilled}
            self.on_refill(refilled)
        self._discard()

    @contextmanager
    def failing(self, index: int) -> Iterator[None]:
        """The trainer has moved on, so rollouts from the old weights would be wrong too."""
        try:
            yield
        except Exception as error:
            self._discard()
            self.faults[index] = (
                f"A weight update failed, so the server generates nothing until a complete one has "
                f"come. {str(error) or repr(error)}"
            )
            raise

    def _submit(self) -> None:
        if self._ready and self.launcher.decisions.lockstep:
            self.launcher.waiting_update = self.apply
        else:
            self.apply()

    def _discard(self) -> None:
        self._ready, self._partial, self.launcher.waiting_update = [], None, None
        self.is_bracketed = False
        for inbox, _ in self._inboxes.values():
            inbox.close()

    def _lacking(self) -> str | None:
        names = [x for inbox, _ in self._inboxes.values() if inbox.is_open for x in inbox.missing()]
        if not names:
            return None
        return (
            f"load_weights has begun an update that still lacks {some_of(names)}. Send the rest, "
            "or call reset_prefix_cache() to apply it as it is."
        )

    def _complete(self, index: int) -> list[Part]:
        # What follows a failed piece may be the rest of the same update.
        needs_all = index in self.faults and not self.is_bracketed
        return self._inboxes[index][0].complete(self.lost, needs_all)

    def _inbox(self, index: int) -> Inbox:
        if index not in self._inboxes:
            if index == DRAFTER and (not can_stage_drafter(self.config) or misreads(self.config)):
                raise ValueError(
                    "vllm-npu-spec cannot update a drafter that each rank holds whole, or that was "
                    "fitted to a rotated target. Restart the engine on the new drafter."
                )
            staged = self._stage(self.path, index == DRAFTER)
            inbox = Inbox(self.models.modules[index], staged.modules[index], self._shared_by(index))
            self._inboxes[index] = inbox, staged.packer.only(inbox.twin)
        return self._inboxes[index][0]

    def _stage(self, path: str, with_drafter: bool, weights: Weights | None = None) -> Models:
        rows = self.launcher.step.rows
        return stage(self.config, self.models, rows, path, with_drafter, weights)

    def _shared_by(self, index: int) -> set[nn.Module]:
        return set(self.models.target.modules()) if index == DRAFTER else set()

    def check_awake(self) -> None:
        if self.config.kv_transfer_config:
            raise ValueError(
                "vllm-npu-spec cannot change weights beside a KV connector, whose peers would send "
                "blocks of the old ones. Restart both sides on the new checkpoint."
            )
        if self.is_asleep:
            raise ValueError('The weights are asleep. First call wake_up(tags=["weights"]).')
