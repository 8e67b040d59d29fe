"""Several dry runs of one line: for each number of drafts, or each layout on so many cards."""

import copy
import json
import shlex
from argparse import Namespace
from collections.abc import Iterator

from vllm_npu_spec.tools.dry_run import checkpoint
from vllm_npu_spec.tools.dry_run.engine import dry_run, parse_line
from vllm_npu_spec.tools.dry_run.options import UsageError
from vllm_npu_spec.tools.sim.errors import OutOfMemoryError

EXPERT_KEYS = "n_routed_experts", "num_experts", "num_local_experts"
CARDS_A_HOST = {"A2": 8, "A3": 16}


def compare(options: Namespace) -> dict:
    """The rows that fit come first, and the fastest of them first."""
    args = parse_line(options.line)
    if options.k and not args.speculative_config:
        raise UsageError("--k needs a --speculative-config in the line.")
    rows = []
    for flags, copies in _layouts(options, args) if options.cards else [([], 1)]:
        for k in options.k or [None]:
            spec = (args.speculative_config or {}) | {"num_speculative_tokens": k}
            line = _with(options.line, spec if k else None) + flags
            rows.append(
                _row(options, line, copies, args.max_num_seqs)
                | {"k": k, "flags": shlex.join(flags)}
            )
    by = "token_ms" if options.acceptance is not None else "step_ms"
    rows.sort(key=lambda row: row.get(by, float("inf")))
    return {key: vars(options)[key] for key in ("chip", "acceptance", "layers")} | {"rows": rows}


def _with(line: list[str], spec: dict | None) -> list[str]:
    """In place of the line's own config, where that is one word of JSON. A later flag wins."""
    if spec is None:
        return line
    if "--speculative-config" not in line:
        return [*line, "--speculative-config", json.dumps(spec)]
    at = line.index("--speculative-config") + 1
    return [*line[:at], json.dumps(spec), *line[at + 1 :]]


def _layouts(options: Namespace, args: Namespace) -> Iterator[tuple[list[str], int]]:
    """Flags, and the data-parallel ranks that share the batch."""
    if args.tensor_parallel_size * args.data_parallel_size > 1 or args.enable_expert_parallel:
        raise UsageError("--cards picks the parallel sizes. Take them out of the line.")
    config = checkpoint.read_config(checkpoint.folder_of(args.model_tag or args.model))
    text, hosts = (
        config.get("text_config") or config,
        -(-options.cards // CARDS_A_HOST[options.chip]),
    )
    is_moe = any(text.get(key) for key in EXPERT_KEYS)
    for tp in range(1, options.cards + 1):
        if options.cards % tp or text["num_attention_heads"] % tp:
            continue
        dp = options.cards // tp
        flags = ["--tensor-parallel-size", str(tp)] + ["--data-parallel-size", str(dp)] * (dp > 1)
        flags += ["--nnodes", str(hosts)] * (hosts > 1)
        yield flags, dp
        if is_moe and options.cards > 1:
            yield [*flags, "--enable-expert-parallel"], dp


def _row(options: Namespace, line: list[str], copies: int, most: int | None) -> dict:
    """Only the graphs of the measured size are captured, which is much quicker."""
    own = copy.copy(options)
    own.batch = -(-(options.batch or min(16, most or 16)) // copies)
    sizes = json.dumps([own.batch])
    own.line = [*line, f"-cc.decode_cudagraph_capture_request_sizes={sizes}"]
    try:
        report = dry_run(own)
    except (OutOfMemoryError, ValueError) as error:
        return {"line": shlex.join(line), "misfit": checkpoint.first_sentence(error)}
    estimate, tokens = report["decode"]["estimate"][options.chip], report["memory"]["cache_tokens"]
    return estimate | {"line": shlex.join(line), "cache_tokens": tokens * copies}
