"""What sampling, n-grams and arrivals cost a step.

python benchmarks/steps.py sampler | ngram | arrivals
"""

import json
import os
import random
import sys
import time
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from vllm_npu_spec.tools.bench.command import ENVIRONMENT
from vllm_npu_spec.tools.bench.shapes import FIELDS, LLAMA

NAMES = map(str, count())


def start(folder: str, vocab: int, spec: dict[str, Any], **options: Any) -> Any:
    """A thin model with dummy weights."""
    from vllm import LLM

    config = LLAMA | dict(zip(FIELDS, (2, 128, 256, 2, 1, vocab), strict=True))
    Path(folder, "config.json").write_text(json.dumps(config))
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "use_tqdm_on_load": False}
    return LLM(folder, speculative_config=spec, **options)


def send(llm: Any, prompt: list[int], **options: Any) -> str:
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": 900, "ignore_eos": True} | options)
    return llm.llm_engine.add_request(next(NAMES), {"prompt_token_ids": prompt}, params)


def step_seconds(llm: Any, batch: int, steps: int, first: dict[str, Any]) -> list[float]:
    """Of decode steps in which only the first request has these options."""
    engine, seconds = llm.llm_engine, []
    names = [send(llm, [i] * 8, **({} if i else first)) for i in range(batch)]
    for _ in range(3 + steps):
        started = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - started)
    engine.abort_request(names, internal=True)
    for _ in range(2):
        engine.step()
    return seconds[3:]


def report(seconds: dict[str, list[float]]) -> None:
    base = median(next(iter(seconds.values())))
    for name, values in seconds.items():
        print(f"{name}: {1e3 * median(values):.2f} ms, {median(values) / base:.2f}x")


def sampler(folder: str) -> None:
    """Batch 40, K=7 and 151,936 words, drafted by the model itself. The cases take turns."""
    spec = {"method": "draft_model", "model": folder, "num_speculative_tokens": 7}
    graphs = {"decode_cudagraph_capture_request_sizes": [40]}
    llm = start(folder, 151_936, spec, max_model_len=256, compilation_config=graphs)
    cases: dict[str, dict[str, Any]] = {
        "greedy": {},
        "one samples": {"temperature": 1},
        "one samples with top-p": {"temperature": 1, "top_p": 0.95},
        "one wants logprobs": {"logprobs": 5},
    }
    seconds = {name: list[float]() for name in cases}
    for _ in range(3):
        for name, options in cases.items():
            seconds[name] += step_seconds(llm, 40, 3, options)
    report(seconds)
    llm.llm_engine.engine_core.shutdown()


def ngram(folder: str) -> None:
    """Eight short texts under two limits, which take turns."""
    seconds: dict[str, list[float]] = {}
    for limit in (1310, 131_072) * 3:
        spec = {"method": "ngram", "num_speculative_tokens": 3}
        llm = start(folder, 1024, spec, max_model_len=limit, max_num_seqs=8)
        seconds.setdefault(f"max_model_len {limit}", []).extend(step_seconds(llm, 8, 60, {}))
        llm.llm_engine.engine_core.shutdown()
    report(seconds)


def arrivals(folder: str) -> None:
    """64 clients on the device's default graphs. A count, so npu-sim can take it too."""
    spec = {"method": "draft_model", "model": folder, "num_speculative_tokens": 3}
    spec |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
    llm, rng = start(folder, 1024, spec, max_model_len=512), random.Random(0)
    waiting = 64
    for _ in range(300):
        for _ in range(waiting):
            prompt = rng.choices(range(1024), k=rng.randint(1, 64))
            send(llm, prompt, temperature=1, max_tokens=rng.randint(16, 400))
        waiting = sum(output.finished for output in llm.llm_engine.step())
    (stats,) = llm.collective_rpc("graph_stats")
    total = stats["decode_steps"] + stats["prefill_steps"]
    replays = stats["replays"] + stats["prefill_replays"]
    print(f"{replays} of {total} steps were one replay ({replays / total:.0%}).")
    print(f"{stats['prefill_steps']} had a prefill. There are {stats['graphs']} graphs.")
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sampler, ngram, arrivals)}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    with TemporaryDirectory() as temporary:
        parts[sys.argv[1]](temporary)
