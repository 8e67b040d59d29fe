"""The demo head's speed over plain decoding, on a machine whose own speed drifts.

`vllm-npu-spec bench` times its ways one after another. Here all engines stay loaded and take turns
on each prompt, so that a slow minute hits them alike.
"""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from vllm_npu_spec.cli.bench.command import ENVIRONMENT
from vllm_npu_spec.cli.bench.engine import decode, engine_options
from vllm_npu_spec.cli.bench.workload import Sample, Workload, chat_prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = Path(__file__).parents[1] / "examples/smollm2-135m-eagle3"
SPEC = {"method": "eagle3", "model": str(HEAD), "num_speculative_tokens": 3}
ALWAYS_WRONG = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1}
WAYS = ("plain", "replay", "adaptive")


@cache
def start(way: str) -> tuple[Any, Workload]:
    from vllm import LLM

    prompts = chat_prompts(MODEL, json.loads((HEAD / "eval_prompts.json").read_text()))
    work = Workload(MODEL, SPEC, {}, {None: prompts}, [1], len(prompts), 128, 0.0, 1)
    if way == "adaptive":
        work = replace(work, spec=SPEC | ALWAYS_WRONG)
    llm = LLM(**engine_options(work, way))
    decode(llm, work, prompts[:1], 8)
    return llm, work


def answer(way: str, index: int) -> Sample:
    llm, work = start(way)
    return decode(llm, work, [work.prompts[None][index]], work.tokens)


def main() -> None:
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    pools = {way: ProcessPoolExecutor(1, get_context("spawn")) for way in WAYS}
    totals = dict.fromkeys(WAYS, Sample())
    for index in range(len(json.loads((HEAD / "eval_prompts.json").read_text()))):
        for way, pool in pools.items():
            totals[way] += pool.submit(answer, way, index).result()
    rates = {way: total.tokens / total.seconds for way, total in totals.items()}
    for way, total in totals.items():
        print(
            f"{way}: {rates[way]:.1f} tokens/s, {rates[way] / rates['plain']:.2f}x plain, "
            f"{total.tokens / total.steps:.2f} tokens a step"
        )


if __name__ == "__main__":
    main()
