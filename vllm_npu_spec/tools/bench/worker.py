"""The plugin's worker, which also times the host's share of a step and works out its floor."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_npu_spec.adapter.output import StepOutput
from vllm_npu_spec.adapter.steps import Steps
from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.declarations import stateful_layers
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.runner.schedule import GrammarMasks, Schedule
from vllm_npu_spec.worker import Worker

PROBE_BYTES, PROBE_WIDTH = 1 << 30, 4096


class Stopwatch:
    seconds = 0.0

    @contextmanager
    def busy(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


@dataclass
class TimedOutput(StepOutput):
    watch: Stopwatch

    def get_output(self) -> ModelRunnerOutput:
        arrays = self.result.wait()
        self.result = replace(self.result, wait=lambda: arrays)
        with self.watch.busy():
            return super().get_output()


class TimedSteps(Steps):
    @cached_property
    def watch(self) -> Stopwatch:
        """Runs during the launch too, but not while the host waits for the device."""
        return Stopwatch()

    def take(self, output: SchedulerOutput) -> ModelRunnerOutput | None:
        with self.watch.busy():
            return super().take(output)

    def _launch(self, schedule: Schedule, masks: GrammarMasks) -> AsyncModelRunnerOutput:
        with self.watch.busy():
            return TimedOutput(**vars(super()._launch(schedule, masks)), watch=self.watch)


class TimedWorker(Worker):
    _steps: TimedSteps

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        self._steps = TimedSteps(self.runner, self.model_runner)

    def clocks(self) -> dict[str, float]:
        launch = self.runner.launch_seconds
        host = self._steps.watch.seconds - launch
        counts = {name: x for name, x in self.graph_stats().items() if isinstance(x, int | float)}
        return counts | {"host_seconds": host}

    def facts(self) -> dict[str, Any]:
        """Of this rank. Byte counts are what one step with all its drafts must read."""
        device, step, model = get_device(), self.runner.step, self.model_config
        k, drafter = self.vllm_config.num_speculative_tokens, step.proposer and step.proposer.model
        passes = [(step.target.model, 1), *([(drafter, k)] if drafter else [])]
        facts = {"device": device.chip_name(), "dtype": str(model.dtype).removeprefix("torch.")}
        sizes = {"k": k, "threads": torch.get_num_threads(), "used_bytes": device.used_bytes()}
        if not self._reads_are_known():
            return facts | sizes
        weights = sum(n * _bytes_read(module) for module, n in passes)
        if drafter and self.speculative_config.uses_aux_hidden_states:
            weights -= (k - 1) * _bytes_read(drafter.get_submodule("model.fc"))
        keys = sum(
            n * sum(tensor.nbytes for tensor in layer.pages.tensors)
            for module, n in passes
            for layer in stateful_layers(module).values()
            if layer.pages
        )
        shards = self.parallel_config.decode_context_parallel_size
        sizes |= {"weight_bytes": weights, "kv_bytes_a_token": keys // shards}
        return facts | sizes | {"bandwidth": _bandwidth(min(weights, PROBE_BYTES), model.dtype)}

    def _reads_are_known(self) -> bool:
        """True if each pass reads all weights and all keys, and each draft takes one pass."""
        model, spec = self.model_config, self.speculative_config
        if model.is_moe or model.quantization or model.is_hybrid:
            return False
        return not (spec and spec.speculator_config.parallel_drafting)


def _bytes_read(model: VllmModule) -> int:
    """Of its matmuls. A device may keep a weight in fewer bits than the model's dtype has."""
    packed = (getattr(layer, "packed", None) for layer in model.modules())
    return sum(tensor.nbytes for each in packed if each for tensor in each.tensors())


def _bandwidth(nbytes: int, dtype: torch.dtype) -> float:
    """Bytes a second: the best of several reads, by a sum and by a matmul of one row."""
    device, rates = get_device(), []
    rows = 16 * max(1, nbytes // (16 * PROBE_WIDTH * dtype.itemsize))
    data = device.zeros((rows, PROBE_WIDTH), dtype).fill_(1 / 3)  # which needs all its bits
    matmul = partial(device.kernels.pack_linear(data), data[:1], None)
    reads: list[Callable[[], object]] = [data.view(torch.float32).sum, matmul]
    for read in reads * 4:
        device.synchronize()
        started = time.perf_counter()
        for _ in range(3):
            read()
        device.synchronize()
        rates.append(3 * data.nbytes / (time.perf_counter() - started))
    return max(rates)
