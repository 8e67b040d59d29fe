"""Launch what the scheduler decided, and hand back the result unread."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger
from vllm_npu_spec.lora.library import Library
from vllm_npu_spec.runner.kinds import StepKind
from vllm_npu_spec.runner.launcher import Launch, Launcher
from vllm_npu_spec.runner.pictures import Pictures
from vllm_npu_spec.runner.planner import Plan, Planner
from vllm_npu_spec.runner.requests import Requests
from vllm_npu_spec.runner.result import StepResult
from vllm_npu_spec.runner.schedule import GrammarMasks, Schedule
from vllm_npu_spec.runner.step import Outcome, Step
from vllm_npu_spec.runner.structured import GrammarExchange
from vllm_npu_spec.runner.sync import RankBatch
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.spec_decode.watch import AcceptanceWatch
from vllm_npu_spec.state.batch import Batch


class Runner:
    def __init__(self, device: Device, config: VllmConfig, step: Step) -> None:
        self.device, self.config, self.step = device, config, step
        adapters = Library(config, step.target.model, step.adapters) if step.adapters else None
        pictures = Pictures(config, step) if step.rows.is_placeholder is not None else None
        self.requests = Requests(step, adapters, pictures)
        self.launcher = Launcher(device, config, step)
        self.planner = Planner(self.launcher)
        self.grammars = GrammarExchange(step, config.num_speculative_tokens)
        self._steps: Counter[tuple[StepKind, bool]] = Counter()  # by kind, and if it has a prefill
        self._steps_by_k: Counter[int] = Counter()
        self._idle_steps = self._copied = 0
        self.launch_seconds = 0.0
        self._warns_of_size = get_tp_group().is_first_rank
        has_drafter = step.proposer is not None and step.proposer.model is not None
        self._watch = AcceptanceWatch() if has_drafter and step.synthetic is None else None

    def launch(self, schedule: Schedule, masks: GrammarMasks) -> StepResult:
        plan = self.planner.plan(schedule, self.requests)
        batch, padding = plan.launch.batch, self.step.rows.padding
        variant = reduce(or_, {self.requests.variants[name] for name in plan.requests})
        drafts = {name: len(ids) for name, ids in schedule.drafts.items()}
        if Variant.PROCESSORS in variant:
            drafts |= dict.fromkeys(self.grammars.take_masks(plan, schedule, masks), 0)
        if batch.num_decodes and self.launcher.waits_before(batch):
            self.step.rows.tighten(plan.requests.values())
        segments = plan.segments(drafts, padding)
        batch.fill(self.device, segments, padding)

        timed = self.planner.adaptive and not plan.launch.has_prefill
        stop_timer = self.device.start_timer() if timed else None
        started = time.perf_counter()
        outcome = self.launcher.run(plan.launch, variant)
        self.launch_seconds += time.perf_counter() - started
        seconds = stop_timer() if stop_timer else None
        self.requests.save_snapshots()
        kind = self._kind(plan.launch)
        self._steps[kind, bool(plan.chunks)] += 1
        self._steps_by_k[batch.k] += 1
        if kind is StepKind.EAGER_SIZE and self._warns_of_size:
            self._warn_of_size(batch)

        return StepResult(
            batch=batch,
            kind=kind,
            scheduled_tokens=sum(schedule.num_tokens.values()),
            request_ids=list(plan.requests),
            last_segments=plan.last_segments,
            finishes_prompt=[n == plan.requests[r].prefill_left for r, n in plan.chunks.items()],
            wait=self.device.copy_out([outcome.report, *self._asked_scores(plan, outcome)]),
            wait_for_nans=None if outcome.nans is None else self.device.copy_out([outcome.nans]),
            wait_for_routes=None
            if outcome.routes is None
            else self.device.copy_out([outcome.routes]),
            chunks=list(plan.chunks.values()),
            start_bounds=[request.computed_bound for request in plan.requests.values()],
            prompt_logprobs=self.requests.score_prompts(plan.chunks, outcome.verified.hidden),
            observe=partial(self._observe, plan, seconds),
        )

    def idle(self) -> None:
        """Join the other data-parallel ranks' collectives, with a batch of padding."""
        launch = self.planner.sync_ranks(RankBatch(), [])
        launch.batch.fill(self.device, [], self.step.rows.padding)
        self.launcher.run(launch, Variant.GREEDY)
        self._idle_steps += 1

    def graph_stats(self) -> dict[str, Any]:
        graphs, steps = self.launcher.graphs, self._steps
        return {
            "decode_steps": sum(steps[kind, False] for kind in StepKind),
            "replays": steps[StepKind.REPLAYED, False],
            "prefill_steps": sum(steps[kind, True] for kind in StepKind),
            "prefill_replays": steps[StepKind.REPLAYED, True],
            "idle_steps": self._idle_steps,
            "copied": self._copied,
            "graphs": len(graphs),
            "batch_sizes": graphs.sizes,
            "steps_by_k": dict(sorted(self._steps_by_k.items())),
            "tasks": graphs.tasks_by_role(),
            "ways": self.device.kernels.ways.in_words(),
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

    def _observe(
        self,
        plan: Plan,
        seconds: Callable[[], float] | None,
        verified: np.ndarray,
        accepted: np.ndarray,
        copied: int,
    ) -> None:
        self._copied += copied
        if self._watch:
            self._watch.observe(verified, accepted, copied)
        if adaptive := self.planner.adaptive:
            rows = [request.row for request in plan.requests.values()]
            adaptive.acceptance.observe(rows[: len(verified)], verified, accepted)
            if seconds:
                adaptive.observe(plan.launch.batch.size, plan.launch.batch.k, seconds())
