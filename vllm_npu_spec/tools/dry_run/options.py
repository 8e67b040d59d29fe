"""The dry run's own options, which come before the `vllm serve` line."""

import argparse
from collections.abc import Callable
from pathlib import Path


class UsageError(ValueError):
    """The options do not fit the launch line or the model's folder."""


def _positive(kind: Callable) -> Callable:
    def number(word: str) -> float:
        if not 0 < (value := kind(word)) < float("inf"):
            raise ValueError(word)
        return value

    number.__name__ = f"positive {kind.__name__}"
    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] vllm serve MODEL [FLAG...]"
    parser.allow_abbrev = False
    add, count = parser.add_argument, _positive(int)
    add("--card-gib", type=_positive(float), default=64, help="the card's memory (64)")
    add("--layers", type=count, help="keep only the target's first layers (all)")
    add("--batch", type=count, help="requests in the decode step (16, or --max-num-seqs if less)")
    add("--context", type=count, help="tokens in a prompt (2048, or half --max-model-len if less)")
    add("--temperature", type=float, default=0.0, help="of every request (0)")
    add("--top-k", type=int, default=0, help="of every request (off)")
    add("--top-p", type=float, default=1.0, help="of every request (off)")
    add("--logprobs", type=int, help="of every request (off)")
    add("--json", type=Path, metavar="FILE", help="also write the whole report there")
    add("line", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(refuse=parser.error)
