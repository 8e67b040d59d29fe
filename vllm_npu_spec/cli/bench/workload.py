"""What is run, and what comes of one run."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

Prompts = list[list[int]]

CHAT_PROMPTS = (
    "Explain how a bicycle's gears make climbing easier.",
    "Write a short email that moves our meeting from Monday to Thursday.",
    "Write a Python function that checks whether a year is a leap year.",
    "Give me some tips for sleeping better.",
    "Tell a short story about a cat who runs a bakery.",
    "What caused the Industrial Revolution?",
    "How do I cook a simple tomato soup?",
    "Compare living in a city with living in the countryside.",
)


class BenchError(Exception):
    """Its message tells the user what to change."""


@dataclass
class Sample:
    """Counts over the decode steps alone: the clock starts at the first token."""

    seconds: float = 0.0
    tokens: int = 0
    # The rest is known only of our own engine.
    steps: int = 0
    kv_tokens: int = 0  # the batch's length, summed over the steps
    host_seconds: float = 0.0
    launch_seconds: float = 0.0
    step_yields: list[int] = field(default_factory=list)  # tokens, for each request and step

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass
class Run:
    way: str
    batch: int
    context: int | None
    samples: list[Sample]  # one for each repeat
    facts: dict[str, Any] = field(default_factory=dict)  # from `TimedWorker.facts`


@dataclass(frozen=True)
class Workload:
    model: str
    spec: dict[str, Any] | None
    engine_args: dict[str, Any]
    prompts: dict[int | None, Prompts]  # by context length; under None, the chat prompts
    batch_sizes: list[int]
    rounds: int  # batches in one repeat
    tokens: int
    temperature: float
    repeats: int

    @property
    def dummy(self) -> bool:
        return self.engine_args.get("load_format") == "dummy"

    @property
    def stops_at_eos(self) -> bool:
        """What a model writes past its end repeats itself, and would flatter a drafter."""
        return None in self.prompts and not self.dummy

    def cases(self) -> list[tuple[int, int | None]]:
        return [(batch, context) for context in self.prompts for batch in self.batch_sizes]

    def batches(self, size: int, context: int | None) -> Iterator[Prompts]:
        pool = self.prompts[context]
        for first in range(0, size * self.rounds, size):
            yield [pool[i % len(pool)] for i in range(first, first + size)]

    def measure(
        self,
        way: str,
        batch: int,
        context: int | None,
        decode: Callable[[Prompts, int], Sample],
        full_warm_up: bool = False,
    ) -> Run:
        """`decode` takes a batch and a number of tokens for each request."""
        batches = list(self.batches(batch, context))
        title = f"{way}, batch {batch}" + (f", context {context}" if context else "")
        with tqdm(desc=title, total=self.repeats * len(batches), unit="batch") as progress:
            if full_warm_up:
                for prompts in batches:
                    decode(prompts, self.tokens)
            else:
                decode([prompt[-32:] for prompt in batches[0]], min(8, self.tokens))
            samples = [Sample() for _ in range(self.repeats)]
            for repeat in range(self.repeats):
                for prompts in batches:
                    samples[repeat] += decode(prompts, self.tokens)
                    progress.update()
        if not all(sample.tokens and sample.seconds for sample in samples):
            raise BenchError(f"{title}: the answers ended too soon to time. Use other --prompts.")
        return Run(way, batch, context, samples)


def random_prompts(count: int, length: int, vocab: int) -> Prompts:
    rng = random.Random(length)
    return [rng.choices(range(vocab), k=length) for _ in range(count)]


def chat_prompts(model: str, texts: list[str]) -> Prompts:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    if tokenizer.chat_template is None:
        return [tokenizer.encode(text) for text in texts]
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
