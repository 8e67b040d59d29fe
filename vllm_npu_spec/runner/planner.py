"""Decide what a step runs: the order of its requests, its number of drafts, and its batch."""

from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_npu_spec.decisions import REREAD_TOKENS
from vllm_npu_spec.runner.launcher import Launch, Launcher
from vllm_npu_spec.runner.requests import Requests
from vllm_npu_spec.runner.sync import NO_GRAPH, Demand, from_first_rank, gather_demands
from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting
from vllm_npu_spec.state.batch import Batch, Slot
from vllm_npu_spec.state.rows import Request


@dataclass(frozen=True)
class Plan:
    launch: Launch
    requests: dict[str, Request]  # in the batch's order
    chunks: dict[str, int]  # the lengths of the prefills, which come last
    places: list[int]  # the last slot of each request

    def slots(self, drafts: dict[str, int], padding_row: int) -> list[Slot]:
        """`drafts` is how many each request may accept."""
        slots, width = [], self.launch.batch.k + 1
        for name, request in self.requests.items():
            row, start = request.row, request.computed_bound
            if (length := self.chunks.get(name)) is None:
                slots.append(Slot(row, row, start, drafts.get(name, 0)))
                continue
            # Each layer stores its keys before it attends, so a slot sees those of the ones before.
            *full, last = range(0, length, width if self.launch.replay else length)
            for skip in full:
                at = start + skip
                slots.append(Slot(row, padding_row, at, skip=skip, lead=width - 1, stop=at + width))
            slots.append(Slot(row, row, start + last, skip=last, lead=length - last - 1))
        return slots


class Planner:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.config = launcher, launcher.config
        self.decisions = decisions = launcher.decisions
        self.adaptive = AdaptiveDrafting(decisions.draft_counts) if decisions.adaptive else None

    def plan(self, schedule: SchedulerOutput, running: Requests) -> Plan:
        decodes, prefills = [], []
        for name, num_tokens in schedule.num_scheduled_tokens.items():
            # A prompt with one token left runs as a decode without drafts.
            if (left := running[name].prefill_left) > 1 or name in running.prompt_logprobs:
                prefills.append((min(num_tokens, left), name))
            else:
                decodes.append(name)
        chunks = {name: length for length, name in sorted(prefills)}

        spec, k = self.config.speculative_config, self.config.num_speculative_tokens
        if spec and spec.num_speculative_tokens_per_batch_size:
            k = schedule.num_spec_tokens_to_schedule
        if self.adaptive and not chunks:
            size = self.launcher.graphs.padded_size(len(decodes)) or len(decodes)
            k = from_first_rank(self.adaptive.choose(size, k))
        slots = len(decodes) + self._riding_slots(chunks, running, k)
        drafting = not schedule.skip_drafts
        launch = self.sync_ranks(
            Demand(k, len(decodes), len(chunks), sum(chunks.values()), slots, drafting),
            list(chunks.values()),
        )
        places = list(range(len(decodes)))
        for length in chunks.values():
            count = -(-length // (launch.batch.k + 1)) if launch.replay else 1
            places.append((places[-1] if places else -1) + count)
        return Plan(launch, {name: running[name] for name in (*decodes, *chunks)}, chunks, places)

    def _riding_slots(self, chunks: dict[str, int], running: Requests, k: int) -> int:
        """How many slots the prefills would take in a graph."""
        slots = reread = 0
        for name, length in chunks.items():
            if name in running.prompt_logprobs:  # They need the states of the whole prompt.
                return NO_GRAPH
            count = -(-length // (k + 1))
            if count > 1 and not self.launcher.step.target.state.spans_slots:
                return NO_GRAPH
            slots += count
            reread += (count - 1) * (running[name].computed_bound + length)
        return slots if reread <= REREAD_TOKENS else NO_GRAPH

    def sync_ranks(self, own: Demand, chunks: list[int]) -> Launch:
        """Pick the batch and k. Ranks that share experts must all pick the same."""
        launcher = self.launcher
        demands = gather_demands(own) if self.decisions.lockstep else [own]
        k = max(self.decisions.draft_counts[0], *(demand.k for demand in demands))
        if size := launcher.graphs.padded_size(max(1, *(demand.slots for demand in demands))):
            return Launch(launcher.decode_batch(size, k), replay=True)
        drafting = any(demand.drafting for demand in demands)
        tokens, requests = map(max, zip(*(demand.padded(k) for demand in demands), strict=True))
        if not any(demand.prefills for demand in demands):
            return Launch(launcher.decode_batch(requests, k), False, drafting)
        num_decodes, most = own.padded(k)[1] - len(chunks), (tokens, requests)
        batch = Batch.build(launcher.device, k, num_decodes, chunks, self.decisions.slack, most)
        return Launch(batch, False, drafting)
