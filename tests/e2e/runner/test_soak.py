"""The property test's long form, through `vllm serve`.

SOAK_REQUESTS sets its length, and SOAK_VOCAB the models' vocabulary.
"""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import httpx
import psutil
import pytest
from vllm import SamplingParams

from tests.helpers.engine import BLOCK, DTYPE, drafted_by, with_good_drafter
from tests.helpers.models.targets import VOCAB
from tests.helpers.oracle import assert_sampled
from tests.helpers.server import REQUEST_SECONDS, serve
from tests.helpers.workload import assert_right_length, random_options, random_prompt

MAX_LEN, ROUNDS = BLOCK + 24, 5


def send(client, seed):
    """Return the request and its tokens, or None if this client hangs up after the first chunk."""
    rng = random.Random(seed)
    prompt, options = random_prompt(rng, MAX_LEN - 1), random_options(rng)
    options["max_tokens"] = min(options["max_tokens"], MAX_LEN - len(prompt))
    options["min_tokens"] = min(options.get("min_tokens", 0), options["max_tokens"])
    body = {"prompt": prompt, "stream": True, "return_token_ids": True, **options}
    hangs_up, output = rng.random() < 0.1, []
    with client.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        if hangs_up:
            next(response.iter_bytes())
            return None
        for line in response.read().split(b"\n"):  # The text may hold other line breaks.
            if line.startswith(b"data: {"):
                output += json.loads(line[6:])["choices"][0]["token_ids"]
    return prompt, output, SamplingParams(**options)


def snapshot(server):
    root = psutil.Process(server.process.pid)
    memory = sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))
    names = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "verified"))
    return memory / 2**20, *(server.metric(name)[0] for name in names)


@pytest.mark.slow
@pytest.mark.timeout(0)  # Each request has its own limit.
@pytest.mark.parametrize("is_hybrid", [False, True], ids=["llama", "hybrid"])
def test_soak(zoo, tmp_path, capsys, is_hybrid):
    vocab = int(os.environ.get("SOAK_VOCAB", VOCAB))
    target, spec = zoo.target(vocab_size=vocab), drafted_by(zoo.noisy(vocab_size=vocab), 3)
    if is_hybrid:
        target, spec = with_good_drafter(zoo, "qwen3_5_moe", 3, vocab_size=vocab)
    size = int(os.environ.get("SOAK_REQUESTS", "500")) // ROUNDS
    flags = [target.path, "--dtype", DTYPE, "--speculative-config", json.dumps(spec)]
    flags += ["--max-model-len", MAX_LEN, "--max-num-seqs", 16, "--max-num-batched-tokens", 256]
    flags += ["--num-gpu-blocks-override", 12, "--kv-cache-memory-bytes", "64M"]
    flags += ["--cudagraph-capture-sizes", 4, 16, 48, "--disable-uvicorn-access-log"]
    with (
        serve(tmp_path, *flags, env={"NPU_SIM_SHARED_BLOCKS": "1"}) as server,
        httpx.Client(base_url=server.url, timeout=REQUEST_SECONDS) as client,
        ThreadPoolExecutor(20) as pool,
    ):
        memory, rates, checked, before = [], [], 0, snapshot(server)
        for first in range(0, ROUNDS * size, size):
            for result in pool.map(lambda seed: send(client, seed), range(first, first + size)):
                if result:
                    assert_sampled(target, *result)
                    assert_right_length(*result, MAX_LEN)
                    checked += 1
            now = snapshot(server)
            memory.append(round(now[0]))
            rates.append(round((now[1] - before[1]) / (now[2] - before[2]), 3))
            before = now
        sleep(2)
        client.post("/v1/completions", json={"prompt": [1], "max_tokens": 1})  # Renews the gauge.
        names = "kv_cache_usage_perc", "num_preemptions_total", "prefix_cache_hits_total"
        usage, preemptions, hits = (server.metric(f"vllm:{name}") for name in names)
    with capsys.disabled():
        print(f"\n{checked} checked; {preemptions=}; {hits=}")
        print(f"By fifth: {memory=} MiB, acceptance {rates}")
    assert usage == [0] and preemptions[0] > 0 and hits[0] > 0
    assert memory[-1] < 1.03 * memory[1]
    least = 0.15 if vocab == VOCAB else 0.05  # Among more words, the draft's noise upsets more.
    assert min(rates) > least and max(rates) - min(rates) < 2 / size**0.5
