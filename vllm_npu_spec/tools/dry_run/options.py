"""The dry run's own options, which come before the `vllm serve` line."""

import argparse
from collections.abc import Callable
from pathlib import Path

CHIP_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9382"}


class UsageError(ValueError):
    """The options do not fit the launch line or the model's folder."""


def _positive(kind: Callable) -> Callable:
    def number(word: str) -> float:
        if not 0 < (value := kind(word)) < float("inf"):
            raise ValueError(word)
        return value

    number.__name__ = f"positive {kind.__name__}"
    return number


def _share(word: str) -> float:
    if not 0 <= float(word) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, not {word}")
    return float(word)


def _counts(word: str) -> list[int]:
    if not all(part.isdecimal() and int(part) for part in word.split(",")):
        raise argparse.ArgumentTypeError(f"must be like 1,2,3, not {word}")
    return list(map(int, word.split(",")))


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
    add("--acceptance", type=_share, help="the share of drafts that stand, for a time per token")
    add("--k", type=_counts, metavar="K,K...", help="compare these numbers of drafts")
    add("--cards", type=count, help="list the layouts that fit on so many cards, fastest first")
    add("--chip", choices=CHIP_NAMES, type=str.upper, help="that picks the ways and the order (A2)")
    add("--json", type=Path, metavar="FILE", help="also write the whole report there")
    add("line", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(refuse=parser.error)
