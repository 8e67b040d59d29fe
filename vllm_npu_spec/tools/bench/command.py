"""The arguments of `vllm-npu-spec bench`, and the order of its work."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm_npu_spec.tools.bench import prompts, report, verdict
from vllm_npu_spec.tools.bench.engine import WAYS, Engine
from vllm_npu_spec.tools.bench.peers import Server, Transformers
from vllm_npu_spec.tools.bench.process import Subprocess
from vllm_npu_spec.tools.bench.shapes import SHAPES, write_shape
from vllm_npu_spec.tools.bench.turns import Entry, Turns
from vllm_npu_spec.tools.bench.workload import ARRIVAL_SECONDS, BenchError, Prompts, Run, Workload

DEFAULT_WAYS, SWEEP_WAYS = ["plain", "eager", "eager-drafter", "replay"], ["plain", "replay"]
SHAPE_TOKENS_A_STEP, SHAPE_CONTEXT = 2.8, 1024
ARRIVAL_BATCH = 32
NO_PLOT = "There will be no plot. For one, install the extra `bench`, or: pip install matplotlib"
ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    count = _at_least(1)
    source.add_argument("model", nargs="?", help="the target: a folder or a Hugging Face name")
    source.add_argument("--shape", choices=SHAPES, help="dummy weights, with an Eagle3 head")
    add("--speculative-config", type=_json_object, metavar="JSON", help="as for vllm serve")
    add(
        "--synthetic",
        type=_at_least(1, float),
        metavar="TOKENS",
        help=f"accept at random, to this many tokens a step (--shape: {SHAPE_TOKENS_A_STEP})",
    )
    add("--dtype", default="auto", choices=("auto", "float32", "bfloat16", "float16"))
    add("--engine-args", type=_json_object, default={}, metavar="JSON", help="more for vllm.LLM")
    ways = "; ".join(f"{way}: {meaning}" for way, meaning in WAYS.items())
    ways += " (default: the first four; with --k or --arrivals, plain and replay)"
    add("--ways", nargs="*", choices=WAYS, metavar="WAY", help=ways)
    add("--k", type=count, nargs="+", metavar="K", help="try each as num_speculative_tokens")
    add(
        "--batch-sizes",
        type=count,
        nargs="+",
        metavar="N",
        help=f"default: 1; with --arrivals, the most requests at once (default: {ARRIVAL_BATCH})",
    )
    add(
        "--arrivals",
        type=_at_least(0.001, float),
        nargs="+",
        metavar="RATE",
        help="send so many requests a second, in place of whole batches",
    )
    add(
        "--requests",
        type=count,
        metavar="N",
        help=f"a round of --arrivals (default: those of {ARRIVAL_SECONDS} seconds)",
    )
    inputs = parser.add_mutually_exclusive_group().add_argument
    inputs(
        "--prompts",
        type=_prompts,
        metavar="FILE",
        help="a prompt a line, a CSV with a prompt column, JSON or JSON Lines; in UTF-8",
    )
    inputs("--contexts", type=count, nargs="+", metavar="N", help="random prompts of N tokens")
    add("--rounds", type=count, default=8, metavar="N", help="turns a repeat (default: 8)")
    add("--tokens", type=_at_least(2), default=128, metavar="N", help="a request (default: 128)")
    add("--temperature", type=_at_least(0, float), default=0.0, metavar="T", help="default: 0")
    add("--repeats", type=count, default=1, metavar="N", help="report the median of N")
    add("--transformers", action="store_true", help="time transformers too")
    add(
        "--server",
        type=_named_url,
        action="append",
        default=[],
        metavar="NAME=URL",
        help="time a running OpenAI-compatible server of the same model too",
    )
    add("--output", type=Path, default="bench", metavar="STEM", help="for STEM.json and STEM.svg")


def run(args: argparse.Namespace) -> int:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        with TemporaryDirectory() as folder:
            _bench(args, Path(folder))
    except (BenchError, OSError) as error:
        print(f"vllm-npu-spec bench: {error}", file=sys.stderr)
        return 1
    return 0


def _bench(args: argparse.Namespace, folder: Path) -> None:
    ways = _ways(args)
    _check(args, ways)
    if not (plots := bool(find_spec("matplotlib"))):
        print(NO_PLOT, file=sys.stderr)
    args.batch_sizes = args.batch_sizes or [ARRIVAL_BATCH if args.arrivals else 1]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    work, runs = _workload(args, folder), list[Run]()
    with closing(Turns(work, _entries(args, work, ways))) as turns:
        for new in turns.run():
            runs += new
            summary = _save(args, work, runs, plots)  # A later failure loses nothing.
    print(f"\n{summary['model']}\n{report.conditions(summary)}\n\n{report.table(summary)}")
    print(f"\nWrote {args.output}.json" + (f" and {args.output}.svg." if plots else "."))
    for warning in summary["warnings"]:
        print(f"Warning: {warning}")
    for each in summary["verdicts"]:
        print(f"\n{verdict.show(each)}")
    if not summary["verdicts"]:
        print("\nA verdict needs a --speculative-config, and the ways plain and replay.")


def _ways(args: argparse.Namespace) -> list[str]:
    if args.ways is not None:
        return list(dict.fromkeys(args.ways))
    if not (args.shape or args.speculative_config):
        return ["plain"]
    return SWEEP_WAYS if args.k or args.arrivals else DEFAULT_WAYS


def _check(args: argparse.Namespace, ways: list[str]) -> None:
    drafted_ways = set(ways) - {"plain"}
    if not (args.shape or args.speculative_config) and (args.synthetic or args.k or drafted_ways):
        raise BenchError("--synthetic, --k, and every way but plain, need --speculative-config.")
    if not (ways or args.transformers or args.server):
        raise BenchError("There is nothing to time. Name --ways, --transformers or --server.")
    if args.k and not drafted_ways:
        raise BenchError("--k needs a way that drafts. Add replay to --ways.")
    if args.shape and args.prompts:
        raise BenchError("A --shape has no tokenizer for --prompts. Use --contexts.")
    if args.requests and not args.arrivals:
        raise BenchError("--requests needs --arrivals. A batch's size is set by --batch-sizes.")
    if args.arrivals and args.transformers:
        raise BenchError("transformers takes only whole batches. Drop it, or --arrivals.")
    if args.arrivals and len(set(args.batch_sizes or ())) > 1:
        raise BenchError("With --arrivals, give one of --batch-sizes: the most requests at once.")
    if len(dict(args.server)) < len(args.server):
        raise BenchError("Give each --server its own name.")


def _workload(args: argparse.Namespace, folder: Path) -> Workload:
    model, spec, length = args.model, args.speculative_config, args.synthetic
    engine_args, contexts = {"dtype": args.dtype} | args.engine_args, args.contexts
    if args.shape:
        model, head = write_shape(args.shape, folder)
        spec, engine_args = head | (spec or {}), engine_args | {"load_format": "dummy"}
        length, contexts = length or SHAPE_TOKENS_A_STEP, contexts or [SHAPE_CONTEXT]
    if length:
        spec |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
    sizes, rates = sorted(set(args.batch_sizes)), tuple(sorted(set(args.arrivals or ())))
    amounts = args.rounds, args.tokens, args.temperature, args.repeats
    pools: dict[int | None, Any] = {context: [] for context in contexts or [None]}
    work = Workload(model, spec, engine_args, pools, sizes, *amounts, rates, args.requests)
    try:
        return replace(work, prompts=_token_ids(work, args.prompts or prompts.CHAT_PROMPTS))
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot load {model}: {error}") from error


def _token_ids(work: Workload, texts: Sequence[prompts.Prompt]) -> dict[int | None, Prompts]:
    """Only as many as the rounds will use, since the longest sizes the engines."""
    from transformers import AutoConfig

    count = work.rounds * max(map(work.turn_size, work.cases()))
    given = work.engine_args
    options = {name: given[name] for name in ("trust_remote_code", "revision") if name in given}
    if None in work.prompts:
        tokenizer = given.get("tokenizer") or work.model
        return {None: prompts.chat_prompts(tokenizer, texts[:count], **options)}
    vocab = AutoConfig.from_pretrained(work.model, **options).get_text_config().vocab_size
    return {n: prompts.random_prompts(count, n, vocab) for n in filter(None, work.prompts)}


def _entries(args: argparse.Namespace, work: Workload, ways: list[str]) -> list[Entry]:
    """The first is the baseline: plain decoding, or else a server, or else the first way."""
    cases = work.cases()

    def engine(way: str, k: int | None) -> Entry:
        return Entry(way, k, cases, lambda _: Subprocess(partial(Engine, work, way, k)))

    def server(name: str, url: str) -> Entry:
        reached = Server(work, name, url)  # now, so that a wrong URL costs no engine's start
        return Entry(name, None, cases, lambda _: reached)

    def transformers(assisted: bool, ours: dict[str, Any]) -> Subprocess:
        dtype = ours.get("dtype") or ("float32" if args.dtype == "auto" else args.dtype)
        return Subprocess(partial(Transformers, work, dtype, assisted))

    entries = [engine("plain", None)] if "plain" in ways else []
    entries += [server(name, url) for name, url in args.server]
    sweep: Sequence[int | None] = sorted(set(args.k or ())) or (None,)
    entries += [engine(way, k) for way in ways if way != "plain" for k in sweep]
    if args.transformers:
        entries.append(Entry("transformers", None, cases, partial(transformers, False)))
        singles = [case for case in cases if case.batch == 1]  # An assistant takes no batches.
        if singles and (work.spec or {}).get("method") == "draft_model" and not work.dummy:
            assisted = partial(transformers, True)
            entries.append(Entry("transformers-assisted", None, singles, assisted))
    return entries


def _save(args: argparse.Namespace, work: Workload, runs: list[Run], plots: bool) -> dict[str, Any]:
    name = args.model or f"{args.shape} shape"
    summary = {"model": name, "arguments": vars(args), **report.summarise(work, runs)}
    summary["verdicts"] = verdict.verdicts(work, summary)
    Path(f"{args.output}.json").write_text(json.dumps(summary, indent=1, default=str) + "\n")
    if plots:
        from vllm_npu_spec.tools.bench import plot

        plot.save(summary, Path(f"{args.output}.svg"))
    return summary


def _at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return kind(text)

    return number


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _prompts(path: str) -> list[prompts.Prompt]:
    try:
        return prompts.read_prompts(Path(path))
    except BenchError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or name in WAYS or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("must be like llama.cpp=http://127.0.0.1:8080")
    return name, url
