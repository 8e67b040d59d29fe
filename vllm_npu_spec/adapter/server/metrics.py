"""Steps by kind, at `/metrics` and in the periodic log, and the drafts that lookup copied."""

from collections import Counter
from dataclasses import replace
from typing import Any

import prometheus_client
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from vllm_npu_spec.devices.selection import takes_over
from vllm_npu_spec.log import logger
from vllm_npu_spec.runner.kinds import COPIED, StepKind

WORDS = {
    StepKind.REPLAYED: "replayed",
    StepKind.EAGER_PREFILL: "eager for a prefill",
    StepKind.EAGER_SIZE: "eager for size",
    StepKind.EAGER_NO_GRAPHS: "eager as graphs are off",
}


class StepLogger(AggregateStatLoggerBase):
    """The `vllm.stat_logger_plugins` entry point. Each step is reported to one API server."""

    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        self.config, self.engines = vllm_config, engine_indexes
        self._counters: dict[tuple[int, StepKind], prometheus_client.Counter] = {}
        self._copied: dict[int, prometheus_client.Counter] = {}
        self._unlogged: Counter[StepKind] = Counter()

    def log_engine_initialized(self) -> None:
        """Not in `__init__`: vLLM's own logger is built later, and drops all `vllm:` metrics."""
        if not takes_over():  # vLLM loads this class on its own platforms too.
            return
        steps = prometheus_client.Counter(
            "vllm:npu_spec_steps",
            "Steps that were one graph replay, and eager ones by their cause.",
            ["model_name", "engine", "kind"],
        )
        copied = prometheus_client.Counter(
            "vllm:npu_spec_copied_tokens",
            "Accepted drafts that were copied from the request's text, in place of the drafter's.",
            ["model_name", "engine"],
        )
        model = self.config.model_config.served_model_name
        self._copied = {engine: copied.labels(model, str(engine)) for engine in self.engines}
        self._counters = {
            (engine, kind): steps.labels(model, str(engine), kind.name.lower())
            for engine in self.engines
            for kind in StepKind
        }

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: Any,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        if self._counters and scheduler_stats and (stats := scheduler_stats.cudagraph_stats):
            mode, _, copied = stats.runtime_mode.partition(COPIED)
            self._counters[engine_idx, StepKind(mode)].inc()
            self._unlogged[StepKind(mode)] += 1
            if copied:
                self._copied[engine_idx].inc(int(copied))
                # vLLM's own loggers come after this one, and tabulate the modes.
                scheduler_stats.cudagraph_stats = replace(stats, runtime_mode=mode)

    def log(self) -> None:
        # One of several API servers sees only some steps. vLLM's own lines stop there too.
        if self._unlogged and self.config.parallel_config._api_process_count == 1:
            counts = (f"{n} {words}" for k, words in WORDS.items() if (n := self._unlogged[k]))
            logger.info("Steps: %s", ", ".join(counts))
        self._unlogged.clear()
