"""Turn what the scheduler decided into a batch, launch it, and hand back its result unread."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from vllm_npu_spec.config.settings import Settings
from vllm_npu_spec.config.speculation import draft_counts, in_lockstep
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.runner.agreement import Demand, from_first_rank, gather_demands
from vllm_npu_spec.runner.launcher import Launcher
from vllm_npu_spec.runner.output import StepOutput
from vllm_npu_spec.runner.prompt_logprobs import PromptLogprobs
from vllm_npu_spec.runner.requests import Requests
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.sampling.grammar import Grammar
from vllm_npu_spec.sampling.sampler import Variant
from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting
from vllm_npu_spec.spec_decode.watch import AcceptanceWatch
from vllm_npu_spec.state.batch import Batch


class Runner:
    def __init__(self, device: Device, config: VllmConfig, step: Step) -> None:
        self.device, self.config, self.step = device, config, step
        self.requests = Requests(step)
        self.launcher = Launcher(device, config, step)
        self.stats: Counter[str] = Counter(decode_steps=0, prefill_steps=0, replays=0)
        self.launch_seconds = 0.0
        self._draft_counts = draft_counts(config)
        adaptive = Settings.of(config).adaptive
        self._adaptive = AdaptiveDrafting(self._draft_counts) if adaptive else None
        has_drafter = step.proposer is not None and step.proposer.model is not None
        self._watch = AcceptanceWatch() if has_drafter and step.synthetic is None else None
        self._lockstep = in_lockstep(config)
        self._drafts_shown = False

    def launch(self, schedule: SchedulerOutput, grammar: GrammarOutput | None) -> StepOutput:
        decodes, chunks = self._order(schedule)
        ids = decodes + list(chunks)
        batch, replay = self._pick_batch(
            self._num_drafts(schedule, decodes, chunks), decodes, chunks
        )
        variant = max(self.requests.variants[name] for name in ids)
        drafts = {name: len(ids) for name, ids in schedule.scheduled_spec_decode_tokens.items()}
        if variant is Variant.FULL:
            self._constrain(batch, ids, drafts, schedule, grammar)
        requests = [self.requests[name] for name in ids]
        entries = [
            (request.row, drafts.get(name, 0), request.computed_bound)
            for name, request in zip(ids, requests, strict=True)
        ]
        batch.fill(self.device, entries, self.step.rows.padding)
        self._drafts_shown = False

        stop_timer = self.device.start_timer() if self._adaptive and not chunks else None
        started = time.perf_counter()
        outcome = self.launcher.run(batch, variant, replay)
        self.launch_seconds += time.perf_counter() - started
        seconds = stop_timer() if stop_timer else None
        self.stats["prefill_steps" if chunks else "decode_steps"] += 1
        self.stats["replays"] += replay

        results = [outcome.report]
        if outcome.scores and (asked := {r.params.num_logprobs for r in requests} - {None}):
            width = 1 + max(map(self.step.sampler.logprobs.width, asked))
            token_ids, values, ranks = outcome.scores
            results += [token_ids[:, :width], values[:, :width], ranks]
        finishes = [
            request.computed_bound + length == len(request.prefill)
            for request, length in zip(requests[len(decodes) :], chunks.values(), strict=True)
        ]
        return StepOutput(
            batch=batch,
            request_ids=ids,
            finishes_prompt=finishes,
            wait=self.device.copy_out(results),
            prompt_logprobs=self._score_prompts(chunks, finishes, outcome.verified.hidden),
            graph_stat=self._graph_stat(schedule, batch, replay),
            observe=partial(self._observe, batch, seconds),
        )

    def idle(self) -> None:
        """Join the other data-parallel ranks' collectives, with a batch of padding."""
        k = 0 if self._lockstep else self.config.num_speculative_tokens
        batch, replay = self._pick_batch(k, [], {})
        batch.fill(self.device, [], self.step.rows.padding)
        self.launcher.run(batch, Variant.GREEDY, replay)
        self.stats["idle_steps"] += 1

    def draft_ids(self, ids: list[str]) -> DraftTokenIds:
        """The scheduler needs real drafts only for a grammar; else their number is enough."""
        k = self.config.num_speculative_tokens
        ids = [name for name in ids if name in self.requests]
        drafts = {name: [-1] * k for name in ids}
        if structured := [name for name in ids if Grammar.applies(self.requests[name].params)]:
            rows = [self.requests[name].row for name in structured]
            drafts.update(zip(structured, self.step.rows.read_drafts(rows, k), strict=True))
        self._drafts_shown = True
        return DraftTokenIds(ids, list(drafts.values()))

    def graph_stats(self) -> dict[str, Any]:
        graphs = self.launcher.graphs
        return {
            **self.stats,
            "graphs": len(graphs),
            "batch_sizes": graphs.sizes,
            "tasks": graphs.tasks_by_role(),
            "launch_seconds": self.launch_seconds,
        }

    def _order(self, schedule: SchedulerOutput) -> tuple[list[str], dict[str, int]]:
        """The decodes, and the prefill chunks' lengths from short to long."""
        decodes, chunks = [], []
        for name, num_tokens in schedule.num_scheduled_tokens.items():
            request = self.requests[name]
            if (
                request.is_prefilling
            ):  # After a prefix hit it may come with drafts that don't exist.
                chunks.append(
                    (min(num_tokens, len(request.prefill) - request.computed_bound), name)
                )
            else:
                decodes.append(name)
        return decodes, {name: length for length, name in sorted(chunks)}

    def _num_drafts(
        self, schedule: SchedulerOutput, decodes: list[str], chunks: dict[str, int]
    ) -> int:
        spec, k = self.config.speculative_config, self.config.num_speculative_tokens
        if spec and spec.num_speculative_tokens_per_batch_size:
            k = schedule.num_spec_tokens_to_schedule
        if self._adaptive and not chunks:
            size = self.launcher.graphs.padded_size(len(decodes)) or len(decodes)
            k = from_first_rank(self._adaptive.choose(size, k))
        return k

    def _pick_batch(self, k: int, decodes: list[str], chunks: dict[str, int]) -> tuple[Batch, bool]:
        """The batch, and whether it has a graph. Ranks that share experts pick alike."""
        own = Demand(k, len(decodes), len(chunks), sum(chunks.values()))
        demands = gather_demands(own) if self._lockstep else [own]
        k = max(self._draft_counts[0], *(demand.k for demand in demands))
        tokens, requests = map(max, zip(*(demand.padded(k) for demand in demands), strict=True))
        if not any(demand.prefills for demand in demands):
            padded = self.launcher.graphs.padded_size(requests)
            return self.launcher.decode_batch(padded or requests, k), padded is not None
        num_decodes, lens = own.padded(k)[1] - len(chunks), list(chunks.values())
        slack = self.launcher.slack
        return Batch.build(self.device, k, num_decodes, lens, slack, (tokens, requests)), False

    def _constrain(
        self,
        batch: Batch,
        ids: list[str],
        drafts: dict[str, int],
        schedule: SchedulerOutput,
        grammar: GrammarOutput | None,
    ) -> None:
        structured = [name for name in ids if Grammar.applies(self.requests[name].params)]
        if not structured:
            return
        draws = dict(zip(ids, batch.sampled.host_lens, strict=False))
        masked = grammar.structured_output_request_ids if grammar else []
        self.step.sampler.grammar.set_masks(draws, masked, grammar and grammar.grammar_bitmask)
        for name in structured:
            # The masks that follow a draft which the scheduler has not seen allow everything.
            if not self._drafts_shown and -1 in schedule.scheduled_spec_decode_tokens.get(name, ()):
                drafts[name] = 0

    def _score_prompts(
        self, chunks: dict[str, int], finishes: list[bool], hidden: Tensor
    ) -> dict[str, PromptLogprobs]:
        """Return those that this step completes."""
        waiting, complete = self.requests.prompt_logprobs, {}
        first = len(hidden) - sum(chunks.values())
        for (name, length), finished in zip(chunks.items(), finishes, strict=True):
            if name in waiting:
                waiting[name].add_chunk(hidden[first : first + length])
                if finished:
                    complete[name] = waiting.pop(name)
            first += length
        return complete

    def _graph_stat(
        self, schedule: SchedulerOutput, batch: Batch, replay: bool
    ) -> CUDAGraphStat | None:
        if not self.config.observability_config.cudagraph_metrics:
            return None
        padded = batch.layout.num_tokens
        real = min(schedule.total_num_scheduled_tokens, padded)
        return CUDAGraphStat(real, padded, padded - real, "FULL" if replay else "NONE")

    def _observe(
        self,
        batch: Batch,
        seconds: Callable[[], float] | None,
        verified: np.ndarray,
        accepted: np.ndarray,
    ) -> None:
        if self._watch:
            self._watch.observe(verified, accepted)
        if self._adaptive and seconds:
            self._adaptive.observe(batch.size, batch.k, seconds(), verified, accepted)
