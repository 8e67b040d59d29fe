"""The arguments of `vllm-npu-spec bench`, and the order of its work."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm_npu_spec.cli.bench import plot, report, workload
from vllm_npu_spec.cli.bench.engine import WAYS, time_engine
from vllm_npu_spec.cli.bench.peers import Server, time_transformers
from vllm_npu_spec.cli.bench.shapes import SHAPES, write_shape
from vllm_npu_spec.cli.bench.workload import BenchError, Run, Workload

DEFAULT_WAYS = ["plain", "eager", "eager-drafter", "replay"]
SHAPE_TOKENS_A_STEP, SHAPE_CONTEXT = 2.8, 1024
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
    add("--ways", nargs="*", choices=WAYS, metavar="WAY", help=f"{ways} (default: the first four)")
    add("--batch-sizes", type=count, default=[1], nargs="+", metavar="N", help="default: 1")
    inputs = parser.add_mutually_exclusive_group().add_argument
    inputs("--prompts", type=_texts, metavar="FILE", help="a JSON list of chat messages")
    inputs("--contexts", type=count, nargs="+", metavar="N", help="random prompts of N tokens")
    add("--rounds", type=count, default=4, metavar="N", help="batches a repeat (default: 4)")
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
    drafted = bool(args.shape or args.speculative_config)
    ways = (DEFAULT_WAYS if drafted else ["plain"]) if args.ways is None else args.ways
    if not drafted and (args.synthetic or set(ways) - {"plain"}):
        raise BenchError("--synthetic, and every way but plain, need --speculative-config.")
    if not (ways or args.transformers or args.server):
        raise BenchError("There is nothing to time. Name --ways, --transformers or --server.")
    if args.shape and args.prompts:
        raise BenchError("A --shape has no tokenizer for --prompts. Use --contexts.")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    servers = [Server(*pair) for pair in args.server]
    work, runs = _workload(args, folder), list[Run]()

    def transformers() -> list[Run]:
        ours = runs[0].facts.get("dtype") if runs else None
        dtype = ours or ("float32" if args.dtype == "auto" else args.dtype)
        return _in_own_process(time_transformers, work, dtype)

    jobs: list[Callable[[], list[Run]]] = [
        *(partial(_in_own_process, time_engine, work, way) for way in dict.fromkeys(ways)),
        *([transformers] if args.transformers else []),
        *(partial(server.time, work) for server in servers),
    ]
    for number, job in enumerate(jobs, 1):
        print(f"[{number}/{len(jobs)}] starting", file=sys.stderr)
        runs += job()
        summary = _save(args, work, runs)  # A later failure loses nothing.
    print(f"\n{summary['model']}\n{report.conditions(summary)}\n\n{report.table(summary['rows'])}")
    print(f"\nWrote {args.output}.json and {args.output}.svg.")


def _workload(args: argparse.Namespace, folder: Path) -> Workload:
    from transformers import AutoConfig

    model, spec, length = args.model, args.speculative_config, args.synthetic
    engine_args, contexts = {"dtype": args.dtype} | args.engine_args, args.contexts
    if args.shape:
        model, head = write_shape(args.shape, folder)
        spec, engine_args = head | (spec or {}), engine_args | {"load_format": "dummy"}
        length, contexts = length or SHAPE_TOKENS_A_STEP, contexts or [SHAPE_CONTEXT]
    if length:
        spec |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": length}
    sizes = sorted(set(args.batch_sizes))
    try:
        vocab, count = AutoConfig.from_pretrained(model).vocab_size, sizes[-1] * args.rounds
        prompts = {n: workload.random_prompts(count, n, vocab) for n in contexts or ()} or {
            None: workload.chat_prompts(model, args.prompts or list(workload.CHAT_PROMPTS))
        }
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot load {model}: {error}") from error
    amounts = args.rounds, args.tokens, args.temperature, args.repeats
    return Workload(model, spec, engine_args, prompts, sizes, *amounts)


def _in_own_process(job: Callable[..., list[Run]], *args: Any) -> list[Run]:
    """So that each engine finds the device's memory free."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        try:
            return pool.submit(_explained, job, *args).result()
        except BrokenExecutor as error:
            raise BenchError("The engine's process died, perhaps for lack of memory.") from error


def _explained(job: Callable[..., list[Run]], *args: Any) -> list[Run]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The bench steps the engine itself.
    try:
        return job(*args)
    except (ValueError, TypeError) as error:  # how vLLM and the plugin refuse a setting
        raise BenchError(str(error)) from error


def _save(args: argparse.Namespace, work: Workload, runs: list[Run]) -> dict[str, Any]:
    name = args.model or f"{args.shape} shape"
    summary = {"model": name, "arguments": vars(args), **report.summarise(work, runs)}
    Path(f"{args.output}.json").write_text(json.dumps(summary, indent=1, default=str) + "\n")
    panels = plot.panels_of(summary["rows"])
    svg = plot.plot(f"{name}: tokens a second", report.conditions(summary), panels)
    Path(f"{args.output}.svg").write_text(svg)
    return summary


def _at_least(least: int, kind: type = int) -> Callable[[str], Any]:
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


def _texts(path: str) -> list[str]:
    try:
        texts = json.loads(Path(path).read_text())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as JSON: {error}") from error
    if not (isinstance(texts, list) and texts and all(t and isinstance(t, str) for t in texts)):
        raise argparse.ArgumentTypeError(f"{path} must hold a list of strings, none of them empty")
    return texts


def _named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or name in WAYS or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("must be like llama.cpp=http://127.0.0.1:8080")
    return name, url
