"""Speeds on a machine whose own speed drifts.

    python benchmarks/paired.py        the demo head, against plain decoding
    python benchmarks/paired.py URL    1.7B drafted by 135M, against a server of the same pair

`vllm-npu-spec bench` times its ways one after another. Here all engines stay loaded and take turns
on each prompt, so that a slow minute hits them alike.
"""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from vllm_npu_spec.cli.bench.command import ENVIRONMENT
from vllm_npu_spec.cli.bench.engine import decode, engine_options
from vllm_npu_spec.cli.bench.peers import Server
from vllm_npu_spec.cli.bench.workload import Sample, Workload, chat_prompts

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
HEAD = Path(__file__).parents[1] / "examples/smollm2-135m-eagle3"
SPEC = {"method": "eagle3", "model": str(HEAD), "num_speculative_tokens": 3}
ALWAYS_WRONG = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1}
# The target, the speculative config, and the way that the bench would call it.
DEMO = {
    "plain": (SMALL, None, "plain"),
    "head": (SMALL, SPEC, "replay"),
    "head, K=2": (SMALL, SPEC | {"num_speculative_tokens": 2}, "replay"),
    "adaptive, always wrong": (SMALL, SPEC | ALWAYS_WRONG, "adaptive"),
}
OURS = DEMO | {"pair": (LARGE, SPEC | {"method": "draft_model", "model": SMALL}, "replay")}


@cache
def start(name: str, tokens: int) -> tuple[Any, Workload]:
    """Returns a function that decodes, warmed up. A name that is not ours is a server's URL."""
    from vllm import LLM

    model, spec, way = OURS.get(name, OURS["pair"])
    prompts = chat_prompts(model, json.loads((HEAD / "eval_prompts.json").read_text()))
    work = Workload(model, spec, {}, {None: prompts}, [1], len(prompts), tokens, 0.0, 1)
    if name in OURS:
        run = partial(decode, LLM(**engine_options(work, way)), work)
    else:
        run = partial(Server("server", name).decode, work)
    run(prompts[:1], 8)
    return run, work


def answer(name: str, index: int, tokens: int) -> Sample:
    run, work = start(name, tokens)
    return run([work.prompts[None][index]], tokens)


def main(names: list[str], prompts: int, tokens: int) -> None:
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    pools = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in names}
    totals = dict.fromkeys(names, Sample())
    for index in range(prompts):
        for name, pool in pools.items():
            totals[name] += pool.submit(answer, name, index, tokens).result()
    rates = {name: total.tokens / total.seconds for name, total in totals.items()}
    for name, total in totals.items():
        steps = f", {total.tokens / total.steps:.2f} tokens a step" if total.steps else ""
        print(f"{name}: {rates[name]:.1f} tokens/s, {rates[name] / rates[names[0]]:.2f}x{steps}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main([sys.argv[1], "pair"], prompts=8, tokens=48)
    else:
        main(list(DEMO), prompts=20, tokens=96)
