"""The dry run's own options, which come before the `vllm serve` line."""

import argparse
from pathlib import Path


class UsageError(ValueError):
    """The options do not fit the launch line or the model's folder."""


def _positive(kind):
    def number(word: str):
        if not 0 < (value := kind(word)) < float("inf"):
            raise ValueError(word)
        return value

    number.__name__ = f"positive {kind.__name__}"
    return number


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m vllm_npu_spec.tools.dry_run",
        usage="%(prog)s [OPTION...] vllm serve MODEL [FLAG...]",
        description="Runs a launch line on a simulated NPU, with no weights and no data. "
        "It is a count, never a timing.",
        allow_abbrev=False,
    )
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
    options = parser.parse_args(words)
    if options.line[:2] != ["vllm", "serve"]:
        parser.error("give a line that starts with `vllm serve`, after the options")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: the folder {options.json.parent} does not exist")
    return options
