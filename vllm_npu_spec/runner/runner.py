"""Launch what the scheduler decided, and hand back the result unread."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_npu_spec.adapter.output import StepOutput
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger
from vllm_npu_spec.runner.kinds import StepKind
from vllm_npu_spec.runner.launcher import Launch, Launcher
from vllm_npu_spec.runner.planner import Plan, Planner
from vllm_npu_spec.runner.requests import Requests
from vllm_npu_spec.runner.step import Outcome, Step
from vllm_npu_spec.runner.structured import GrammarExchange
from vllm_npu_spec.runner.sync import RankBatch
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.spec_decode.watch import AcceptanceWatch
from vllm_npu_spec.state.batch import Batch


class Runner:
    def __init__(self, device: Device, config: VllmConfig, step: Step) -> None:
        self.device, self.config, self.step = device, config, step
        self.requests = Requests(step)
        self.launcher = Launcher(device, config, step)
        self.planner = Planner(self.launcher)
        self.grammars = GrammarExchange(step, config.num_speculative_tokens)
        self.stats: Counter[str] = Counter(
            decode_steps=0, replays=0, prefill_steps=0, prefill_replays=0
        )
        self.launch_seconds = 0.0
        self._warns_of_size = get_tp_group().is_first_rank
        has_drafter = step.proposer is not None and step.proposer.model is not None
        self._watch = AcceptanceWatch() if has_drafter and step.synthetic is None else None

    def launch(self, schedule: SchedulerOutput, masks: GrammarOutput | None) -> StepOutput:
        plan = self.planner.plan(schedule, self.requests)
        batch, padding = plan.launch.batch, self.step.rows.padding
        variant = reduce(or_, {self.requests.variants[name] for name in plan.requests})
        drafts = {name: len(ids) for name, ids in schedule.scheduled_spec_decode_tokens.items()}
        if Variant.PROCESSORS in variant:
            drafts |= dict.fromkeys(self.grammars.take_masks(plan, schedule, masks), 0)
        segments = plan.segments(drafts, padding)
        batch.fill(self.device, segments, padding)

        timed = self.planner.adaptive and not plan.chunks
        stop_timer = self.device.start_timer() if timed else None
        started = time.perf_counter()
        outcome = self.launcher.run(plan.launch, variant)
        self.launch_seconds += time.perf_counter() - started
        seconds = stop_timer() if stop_timer else None
        self.stats["prefill_steps" if plan.chunks else "decode_steps"] += 1
        self.stats["prefill_replays" if plan.chunks else "replays"] += plan.launch.replay
        if (kind := self._kind(plan.launch)) is StepKind.EAGER_SIZE and self._warns_of_size:
            self._warn_of_size(batch)

        return StepOutput(
            batch=batch,
            request_ids=list(plan.requests),
            places=plan.places,
            finishes_prompt=[n == plan.requests[r].prefill_left for r, n in plan.chunks.items()],
            wait=self.device.copy_out([outcome.report, *self._asked_scores(plan, outcome)]),
            wait_for_nans=None if outcome.nans is None else self.device.copy_out([outcome.nans]),
            prompt_logprobs=self.requests.score_prompts(plan.chunks, outcome.verified.hidden),
            graph_stat=self._graph_stat(batch, kind, schedule.total_num_scheduled_tokens),
            observe=partial(self._observe, batch, seconds),
        )

    def idle(self) -> None:
        """Join the other data-parallel ranks' collectives, with a batch of padding."""
        launch = self.planner.sync_ranks(RankBatch(), [])
        launch.batch.fill(self.device, [], self.step.rows.padding)
        self.launcher.run(launch, Variant.GREEDY)
        self.stats["idle_steps"] += 1

    def graph_stats(self) -> dict[str, Any]:
        graphs = self.launcher.graphs
        return {
            **self.stats,
            "graphs": len(graphs),
            "batch_sizes": graphs.sizes,
            "tasks": graphs.tasks_by_role(),
            "launch_seconds": self.launch_seconds,
        }

    def _asked_scores(self, plan: Plan, outcome: Outcome) -> list[Tensor]:
        if outcome.scores is None:
            return []
        asked = {request.sampling_params.num_logprobs for request in plan.requests.values()} - {
            None
        }
        width = 1 + max(map(self.step.sampler.logprobs.width, asked), default=0)
        ids, values, ranks = outcome.scores
        return [ids[:, :width], values[:, :width], ranks] if asked else []

    def _kind(self, launch: Launch) -> StepKind:
        """Among ranks that step together, the cause may be another rank's."""
        if launch.replay:
            return StepKind.REPLAYED
        if not (sizes := self.launcher.graphs.sizes):
            return StepKind.EAGER_NO_GRAPHS
        too_many = launch.batch.num_decodes > sizes[-1]
        return StepKind.EAGER_SIZE if too_many else StepKind.EAGER_PREFILL

    def _warn_of_size(self, batch: Batch) -> None:
        self._warns_of_size = False
        limits, largest = self.config.scheduler_config, self.launcher.graphs.sizes[-1]
        tokens = limits.max_num_seqs * (self.config.num_speculative_tokens + 1)
        flags = "--max-cudagraph-capture-size"
        if limits.max_num_batched_tokens < tokens:  # It bounds the graphs too.
            flags = f"--max-num-batched-tokens and {flags}"
        logger.warning(
            "A step of %d requests ran eagerly, as the largest graph holds %d. Raise %s to %d "
            "(if you list capture sizes, extend the list), or lower --max-num-seqs to %d.",
            *(batch.num_decodes, largest, flags, tokens, largest),
        )

    @staticmethod
    def _graph_stat(batch: Batch, kind: StepKind, scheduled: int) -> CUDAGraphStat:
        padded = batch.layout.num_tokens
        real = min(scheduled, padded)
        return CUDAGraphStat(real, padded, padded - real, kind.value)

    def _observe(
        self,
        batch: Batch,
        seconds: Callable[[], float] | None,
        verified: np.ndarray,
        accepted: np.ndarray,
    ) -> None:
        if self._watch:
            self._watch.observe(verified, accepted)
        if self.planner.adaptive and seconds:
            self.planner.adaptive.observe(batch.size, batch.k, seconds(), verified, accepted)
