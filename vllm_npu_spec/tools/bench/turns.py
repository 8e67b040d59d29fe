"""Contenders stay loaded and take turns on each batch, so that a slow minute hits them alike."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
from tqdm import tqdm

from vllm_npu_spec.tools.bench.process import Crashed, Subprocess, host_has_room
from vllm_npu_spec.tools.bench.workload import BenchError, Case, Contender, Run, Sample, Workload

LOAD_SECONDS = 0.25


def label(way: str, k: int | None) -> str:
    return f"{way} K={k}" if k else way


@dataclass(eq=False)
class Entry:
    way: str
    k: int | None
    cases: list[Case]
    start: Callable[[dict[str, Any]], Contender]  # given the facts of an engine that has started

    def __str__(self) -> str:
        return label(self.way, self.k)


class Turns:
    """The first entry is the baseline.

    If memory does not hold all entries, they run in groups, each with the baseline. Those that do
    not fit beside it either run after it.
    """

    def __init__(self, work: Workload, entries: list[Entry]) -> None:
        self.work, self.baseline, self.waiting = work, entries[0], list(entries)
        self.loaded: dict[Entry, Contender] = {}
        self.facts: dict[Entry, dict[Case, dict[str, Any]]] = {}
        self.baseline_turns: dict[Case, list[Sample]] = {}  # the latest

    def run(self) -> Iterator[list[Run]]:
        """Yields the new runs after each case."""
        while self.waiting:
            group = []
            while self.waiting and self._load(self.waiting[0]):
                group.append(self.waiting.pop(0))
            for case in self.work.cases():
                if any(case in entry.cases for entry in group):
                    yield self._time(case, group)
            # A baseline that had no room for a neighbour must make way.
            stays = self.waiting and group and len(self.loaded) > 1
            self.close(keep=self.baseline if stays else None)

    def close(self, keep: Entry | None = None) -> None:
        for entry in [entry for entry in self.loaded if entry is not keep]:
            self.loaded.pop(entry).close()

    def _load(self, entry: Entry) -> bool:
        """Returns False if it has to wait for the others' memory."""
        others = [other for other in self.loaded.values() if isinstance(other, Subprocess)]
        if not host_has_room(others):
            print(f"{entry} waits: the host's memory would not hold it too.", file=sys.stderr)
            return False
        print(f"Starting {entry}.", file=sys.stderr)
        known = (facts for by_case in self.facts.values() for facts in by_case.values())
        self.loaded[entry] = entry.start(next(filter(None, known), {}))
        try:
            self.facts[entry] = self.loaded[entry].prepare(entry.cases)
        except BenchError as error:
            if not (others and isinstance(error, Crashed)):
                raise BenchError(f"{entry}: {error}") from error
            self.loaded.pop(entry).close()
            reason = str(error).splitlines()[-1]
            print(f"{entry} waits: it did not start beside the others. {reason}", file=sys.stderr)
            return False
        return True

    def _time(self, case: Case, group: list[Entry]) -> list[Run]:
        entries = [entry for entry in self.loaded if case in entry.cases]
        turns = {entry: list[Sample]() for entry in entries}
        load = psutil.cpu_percent(LOAD_SECONDS)
        batches = self.work.turns(case) * self.work.repeats
        for number, prompts in enumerate(tqdm(batches, desc=str(case), unit="round")):
            first = number % len(entries)  # Nobody always runs first.
            for entry in entries[first:] + entries[:first]:
                try:
                    turns[entry].append(self.loaded[entry].take_turn(case, prompts))
                except BenchError as error:
                    raise BenchError(f"{entry}: {error}") from error
        load = (load + psutil.cpu_percent(LOAD_SECONDS)) / 200

        for entry, samples in turns.items():
            if not all(repeat.tokens and repeat.seconds for repeat in self.work.by_repeat(samples)):
                raise BenchError(
                    f"{entry}, {case}: the answers ended too soon to time. Use other --prompts, "
                    "or lower --batch-sizes."
                )
        if together := self.baseline in turns:
            self.baseline_turns[case] = turns[self.baseline]
        runs = []
        for entry in (entry for entry in entries if entry in group):
            baseline = None if entry is self.baseline else self.baseline_turns.get(case)
            facts = self.facts[entry][case]
            runs.append(
                Run(entry.way, entry.k, case, turns[entry], facts, baseline, together, load)
            )
        return runs
