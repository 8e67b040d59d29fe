"""What is run, and what comes of one run."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Prompts = list[list[int]]

ARRIVAL_SECONDS, FEWEST_ARRIVALS = 10, 4  # of one turn, unless the user gives a count


class BenchError(Exception):
    """Its message tells the user what to change."""


class Case(NamedTuple):
    batch: int  # under arrivals, the most requests that run at once
    context: int | None  # None for chat prompts
    rate: float | None = None  # arrivals a second; None if a batch starts together

    def __str__(self) -> str:
        load = f"{self.rate:g} requests a second" if self.rate else f"batch {self.batch}"
        return load + (f", context {self.context}" if self.context else "")


@dataclass
class Sample:
    """One turn of one contender, or the sum of several.

    For a batch, `seconds` and `tokens` cover its decode steps. Under arrivals they are sums over
    the requests, each from its arrival to its last token.
    """

    seconds: float = 0.0
    tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)  # for each request
    # The rest is known only of our own engine.
    steps: int = 0
    replays: int = 0
    kv_tokens: int = 0  # the batch's length, summed over the steps
    host_seconds: float = 0.0
    launch_seconds: float = 0.0
    step_yields: list[int] = field(default_factory=list)  # tokens, for each request and step

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


@dataclass
class Run:
    way: str
    k: int | None  # set in a sweep
    case: Case
    turns: list[Sample]  # round by round, and then repeat by repeat
    facts: dict[str, Any] = field(default_factory=dict)  # from `TimedWorker.facts`
    baseline: list[Sample] | None = None  # the baseline's turns on the same prompts
    took_turns: bool = True  # with the baseline
    other_load: float = 0.0  # the share of the host's CPUs in use while no contender ran


@dataclass(frozen=True)
class Workload:
    model: str
    spec: dict[str, Any] | None
    engine_args: dict[str, Any]
    prompts: dict[int | None, Prompts]  # by context length; under None, the chat prompts
    batch_sizes: list[int]
    rounds: int  # turns in one repeat
    tokens: int
    temperature: float
    repeats: int
    rates: tuple[float, ...] = ()
    requests: int | None = None  # in one turn of arrivals

    @property
    def dummy(self) -> bool:
        return self.engine_args.get("load_format") == "dummy"

    @property
    def stops_at_eos(self) -> bool:
        """What a model writes past its end repeats itself, and would flatter a drafter."""
        return None in self.prompts and not self.dummy

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt) for pool in self.prompts.values() for prompt in pool)

    def cases(self) -> list[Case]:
        loads = [(batch, rate) for batch in self.batch_sizes for rate in self.rates or [None]]
        return [Case(batch, context, rate) for context in self.prompts for batch, rate in loads]

    def turn_size(self, case: Case) -> int:
        if not case.rate:
            return case.batch
        return self.requests or max(FEWEST_ARRIVALS, math.ceil(case.rate * ARRIVAL_SECONDS))

    def turns(self, case: Case) -> list[Prompts]:
        """The prompts of each turn in one repeat."""
        pool, size = self.prompts[case.context], self.turn_size(case)
        firsts = range(0, size * self.rounds, size)
        return [[pool[i % len(pool)] for i in range(first, first + size)] for first in firsts]

    def by_repeat(self, turns: list[Sample]) -> list[Sample]:
        firsts = range(0, len(turns), self.rounds)
        return [sum(turns[first : first + self.rounds], Sample()) for first in firsts]

    def by_round(self, turns: list[Sample]) -> list[Sample]:
        return [sum(turns[first :: self.rounds], Sample()) for first in range(self.rounds)]

    def reuses_prompts(self, case: Case) -> bool:
        return self.rounds * self.turn_size(case) > len(self.prompts[case.context])


class Contender:
    """Something to time: our engine run one way, or a peer."""

    def __init__(self, work: Workload) -> None:
        self.work = work

    def decode(self, prompts: Prompts, tokens: int) -> Sample:
        """Start all prompts at once, and make up to so many tokens for each."""
        raise NotImplementedError

    def serve(self, prompts: Prompts, tokens: int, rate: float) -> Sample:
        """Start `rate` prompts a second, evenly spaced, and answer all of them."""
        raise NotImplementedError

    def take_turn(self, case: Case, prompts: Prompts) -> Sample:
        if case.rate:
            return self.serve(prompts, self.work.tokens, case.rate)
        return self.decode(prompts, self.work.tokens)

    def warm_up(self, case: Case) -> None:
        prompts, tokens = self.work.turns(case)[0][: case.batch], min(8, self.work.tokens)
        if case.rate:
            self.serve(prompts, tokens, math.inf)
        else:
            self.decode(prompts, tokens)

    def prepare(self, cases: list[Case]) -> dict[Case, dict[str, Any]]:
        """Warm up, and return the facts that a report needs of each case."""
        for case in cases:
            self.warm_up(case)
        return {case: {} for case in cases}

    def close(self) -> None:
        """Give back the device."""
