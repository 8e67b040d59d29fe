"""Decide what a step runs: the order of its requests, its number of drafts, and its batch."""

from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_npu_spec.config.settings import Settings
from vllm_npu_spec.config.speculation import draft_counts, in_lockstep
from vllm_npu_spec.runner.agreement import Demand, from_first_rank, gather_demands
from vllm_npu_spec.runner.launcher import Launcher
from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Request


@dataclass(frozen=True)
class Plan:
    batch: Batch
    replay: bool  # whether the batch has a graph
    requests: dict[str, Request]  # in the batch's order
    chunks: dict[str, int]  # the lengths of the prefills, which come last


class Planner:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.config = launcher, launcher.config
        counts, adaptive = draft_counts(self.config), Settings.of(self.config).adaptive
        self.adaptive = AdaptiveDrafting(counts) if adaptive else None
        self._fewest_drafts = counts[0]
        self._lockstep = in_lockstep(self.config)

    def plan(self, schedule: SchedulerOutput, running: dict[str, Request]) -> Plan:
        decodes, prefills = [], []
        for name, num_tokens in schedule.num_scheduled_tokens.items():
            if (left := running[name].prefill_left) > 0:
                # After a prefix hit, the scheduler may add drafts that nobody has made.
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
        batch, replay = self.pick_batch(k, len(decodes), list(chunks.values()))
        return Plan(batch, replay, {name: running[name] for name in (*decodes, *chunks)}, chunks)

    def pick_batch(self, k: int, num_decodes: int, chunks: list[int]) -> tuple[Batch, bool]:
        """The batch, and whether it has a graph. Ranks that share experts pick alike."""
        launcher, own = self.launcher, Demand(k, num_decodes, len(chunks), sum(chunks))
        demands = gather_demands(own) if self._lockstep else [own]
        k = max(self._fewest_drafts, *(demand.k for demand in demands))
        tokens, requests = map(max, zip(*(demand.padded(k) for demand in demands), strict=True))
        if not any(demand.prefills for demand in demands):
            padded = launcher.graphs.padded_size(requests)
            return launcher.decode_batch(padded or requests, k), padded is not None
        num_decodes, most = own.padded(k)[1] - len(chunks), (tokens, requests)
        return Batch.build(launcher.device, k, num_decodes, chunks, launcher.slack, most), False
