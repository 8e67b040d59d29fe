"""Decide what a step runs: the order of its requests, its number of drafts, and its batch."""

from dataclasses import dataclass, replace

import numpy as np

from vllm_npu_spec.decisions import REREAD_TOKENS
from vllm_npu_spec.runner.launcher import Launch, Launcher
from vllm_npu_spec.runner.requests import Requests
from vllm_npu_spec.runner.schedule import Schedule
from vllm_npu_spec.runner.sync import NO_GRAPH, RankBatch, from_first_rank, gather_batches
from vllm_npu_spec.spec_decode.adaptive import AdaptiveDrafting
from vllm_npu_spec.state.batch import Batch, Segment
from vllm_npu_spec.state.rows import Request


@dataclass(frozen=True)
class Plan:
    launch: Launch
    requests: dict[str, Request]  # in the batch's order
    chunks: dict[str, int]  # the lengths of the prefills, which come last
    last_segments: list[int]  # of each request

    def segments(self, drafts: dict[str, int], padding_row: int) -> list[Segment]:
        """`drafts` is how many each request may accept."""
        segments, width = [], self.launch.batch.k + 1
        for name, request in self.requests.items():
            row, start = request.row, request.computed_bound
            if (length := self.chunks.get(name)) is None:
                segments.append(Segment(row, row, start, drafts.get(name, 0)))
                continue
            # Each layer stores its keys before it attends, so a segment sees earlier ones' keys.
            *full, last = range(0, length, width if self.launch.replay else length)
            for skip in full:
                at = start + skip
                segments.append(
                    Segment(
                        row,
                        padding_row,
                        at,
                        tokens_before=skip,
                        first_sampled=width - 1,
                        store_until=at + width,
                    )
                )
            segments.append(
                Segment(row, row, start + last, tokens_before=last, first_sampled=length - last - 1)
            )
        return segments


class Planner:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.decisions = decisions = launcher.decisions
        counts, rows = decisions.draft_counts, launcher.step.rows.padding
        self.adaptive = AdaptiveDrafting(counts, rows) if decisions.adaptive else None
        # By k: the tokens that the other ranks which step with this one expected of the last step.
        self._others = np.zeros(counts[-1] + 1 if decisions.adaptive else 0)

    def plan(self, schedule: Schedule, running: Requests) -> Plan:
        decodes, prefills = [], []
        for name, num_tokens in schedule.num_tokens.items():
            # A prompt with one token left runs as a decode without drafts.
            if (left := running[name].prefill_left) > 1 or running.runs_eagerly(name, left):
                prefills.append((min(num_tokens, left), name))
            else:
                decodes.append(name)
        chunks = {name: length for length, name in sorted(prefills)}

        k, tokens = schedule.k, None
        if self.adaptive:
            for name in schedule.new:
                self.adaptive.acceptance.forget(running[name].row)
        if self.adaptive and not chunks:
            size = self.launcher.graphs.padded_size(len(decodes)) or len(decodes)
            tokens = self.adaptive.acceptance.tokens_a_step([running[r].row for r in decodes])
            k = from_first_rank(self.adaptive.choose(size, k, tokens + self._others))
        segments = len(decodes) + self._riding_segments(chunks, running, k)
        launch = self.sync_ranks(
            RankBatch(
                k, len(decodes), len(chunks), sum(chunks.values()), segments, schedule.needs_drafts
            ),
            list(chunks.values()),
            tokens,
        )
        batch, requests = launch.batch, {name: running[name] for name in (*decodes, *chunks)}
        if running.pictures:
            media = running.pictures.prepare(requests, chunks, batch.layout.num_tokens)
            launch = launch._replace(batch=replace(batch, media=media)) if media else launch
        last_segments = list(range(len(decodes)))
        for length in chunks.values():
            count = -(-length // (launch.batch.k + 1)) if launch.replay else 1
            last_segments.append((last_segments[-1] if last_segments else -1) + count)
        return Plan(launch, requests, chunks, last_segments)

    def _riding_segments(self, chunks: dict[str, int], running: Requests, k: int) -> int:
        """How many segments the prefills would take in a graph."""
        segments = reread = 0
        for name, length in chunks.items():
            if running.runs_eagerly(name, length):
                return NO_GRAPH
            count = -(-length // (k + 1))
            if count > 1 and not self.launcher.step.target.state.spans_segments:
                return NO_GRAPH
            segments += count
            reread += (count - 1) * (running[name].computed_bound + length)
        return segments if reread <= REREAD_TOKENS else NO_GRAPH

    def sync_ranks(
        self, own: RankBatch, chunks: list[int], expected: np.ndarray | None = None
    ) -> Launch:
        """Pick the batch and k. Ranks that share experts must all pick the same."""
        launcher = self.launcher
        own = own._replace(
            stale_graphs=launcher.stale_graphs,
            update_waits=launcher.waiting_update is not None,
            unfit=launcher.unfitness() != "",
        )
        ranks = [own]
        if self.decisions.lockstep:
            expected = np.zeros_like(self._others) if expected is None else expected
            ranks, total = gather_batches(own, expected)
            self._others = total - expected
        if launcher.waiting_update and all(rank.update_waits for rank in ranks):
            launcher.waiting_update()
            own = own._replace(stale_graphs=launcher.stale_graphs, unfit=launcher.unfitness() != "")
            ranks, _ = gather_batches(own, np.zeros(0))
        launcher.has_unfit_peer = any(rank.unfit for rank in ranks)
        if any(rank.stale_graphs for rank in ranks):  # A capture has collectives too.
            launcher.capture_again()
        has_prefill = any(rank.prefills for rank in ranks)
        if self.adaptive and not has_prefill:  # The busiest rank's size is the step's.
            k = max(ranks, key=lambda rank: rank.decodes).k
        else:
            k = max(self.decisions.draft_counts[0], *(rank.k for rank in ranks))
        if size := launcher.graphs.padded_size(max(1, *(rank.segments for rank in ranks))):
            return Launch(launcher.decode_batch(size, k), True, True, has_prefill)
        needs_drafts = any(rank.needs_drafts for rank in ranks)
        tokens, requests = map(max, zip(*(rank.padded(k) for rank in ranks), strict=True))
        if not has_prefill:
            return Launch(launcher.decode_batch(requests, k), False, needs_drafts)
        num_decodes, most = own.padded(k)[1] - len(chunks), (tokens, requests)
        batch = Batch.build(launcher.device, k, num_decodes, chunks, self.decisions.slack, most)
        return Launch(batch, False, needs_drafts, has_prefill)
