"""The worker's methods for trainers, by vLLM's names."""

import hashlib
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tp_group

from vllm_npu_spec.loading.refill import named_weights
from vllm_npu_spec.ranks import on_all_ranks
from vllm_npu_spec.runner.assembly import Models
from vllm_npu_spec.runner.launcher import Launcher
from vllm_npu_spec.training.sleep import Sleeper, place_of
from vllm_npu_spec.training.transports import RECEIVERS, Receiver
from vllm_npu_spec.training.updates import DRAFTER, TARGET, Updates
from vllm_npu_spec.training.watching import Watch

METHODS = (
    *("sleep", "discard", "reset_weights", "compute_weight_checksums"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
    *("start_weight_update", "start_draft_weight_update", "update_weights", "finish_weight_update"),
)


class Training:
    """Also the worker's `model_runner`, where trainers' extensions look for the models."""

    def __init__(self, launcher: Launcher, models: Models) -> None:
        self.launcher, self.vllm_config, self._models = launcher, launcher.config, models.modules
        self.updates = Updates(launcher, models)
        self.sleeper = Sleeper(self.updates)
        self.discard = self.sleeper.discard
        self._watch = Watch(models.modules)
        self._receiver: Receiver | None = None
        self._updated = TARGET
        for index, model in enumerate(models.modules):
            model.load_weights = partial(self.updates.load, index)
        launcher.unfitness = lambda: self._watch.fault or self.updates.unfitness()
        self.updates.on_refill = self._watch.refilled

    @property
    def _has_weights(self) -> bool:
        return not (self.updates.is_asleep or self.updates.lost)

    @property
    def model(self) -> nn.Module:
        self._watch.hand_out(self._has_weights)
        return self._models[TARGET]

    def get_model(self) -> nn.Module:
        return self.model

    @property
    def drafter(self) -> SimpleNamespace | None:
        self._watch.hand_out(self._has_weights)
        return SimpleNamespace(model=self._models[DRAFTER]) if self._models[DRAFTER:] else None

    def before_step(self, is_idle: bool, reset_at: float) -> None:
        self.updates.settle(reset_at)
        if self._watch.has_changed(is_idle, self._has_weights):
            self.launcher.stale_graphs = self.launcher.has_new_weights = True

    def sleep(self, level: int = 1) -> None:
        self.before_step(is_idle=True, reset_at=0)
        self.sleeper.sleep(level)
        self._watch.accept()

    def wake_up(self, tags: list[str] | None) -> None:
        self.before_step(is_idle=True, reset_at=0)
        self.sleeper.wake_up(tags)
        self._watch.accept()

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        if (transfer := self.vllm_config.weight_transfer_config) is None:
            raise ValueError("Weight transfer is off. Start with --weight-transfer-config.")
        parallel = self.vllm_config.parallel_config
        worker = parallel.data_parallel_index * parallel.world_size + parallel.rank
        try:
            self._receiver = RECEIVERS[transfer.backend](worker, **init_info)
        except TypeError as error:
            raise ValueError(f"This is no init_info for {transfer.backend}: {error}") from None

    def shutdown_weight_transfer_engine(self) -> None:
        self._receiver = None

    def start_weight_update(self) -> None:
        self._start(TARGET)

    def start_draft_weight_update(self) -> None:
        if self.drafter is None:
            raise ValueError("This engine's speculative method has no weights to update.")
        self._start(DRAFTER)

    def _start(self, index: int) -> None:
        """Drops an update that never finished, as its trainer may have died."""
        if self._receiver is None:
            raise ValueError("Call init_weight_transfer_engine before an update.")
        self.updates.begin()
        self._updated = index

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._check_started()
        with self.updates.failing(self._updated):
            on_all_ranks(partial(self._receive, update_info))

    def _receive(self, update_info: dict[str, Any]) -> None:
        assert self._receiver
        self.updates.load(self._updated, self._receiver.receive(**update_info))

    def finish_weight_update(self) -> None:
        self._check_started()
        self.updates.finish()

    def _check_started(self) -> None:
        if not (self.updates.is_bracketed and self._receiver):
            raise ValueError("No update is open, or it has failed. Call start_weight_update.")

    def compute_weight_checksums(self) -> dict[str, str]:
        """Of the device's form, so only engines with the same device and flags compare."""
        self.updates.check_awake()
        self.updates.settle()
        self.updates.apply()
        rank = self.vllm_config.parallel_config.data_parallel_index
        prefix = f"dp{rank}:pp0:pcp0:tp{get_tp_group().rank_in_group}:"
        return {
            prefix + name: hashlib.sha256(
                weight.data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            ).hexdigest()
            for name, weight in named_weights(self._models[TARGET])
        }

    def reset_weights(self) -> None:
        """So that checksums show whether the next update brings every weight."""
        self.updates.check_awake()
        lost = self.sleeper.lose_weights()
        self.launcher.device.synchronize()
        for _, weight in named_weights(self._models[TARGET]):
            if place_of(weight) in lost:
                weight.data.zero_()
