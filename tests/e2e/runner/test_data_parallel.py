"""Data parallelism, several nodes and Ray, behind `vllm serve`. Every request has a deadline."""

import json
import os
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import httpx
import openai
import psutil
import pytest

from tests.helpers.data_parallel import DP, DRAFTER_ALONE, EP, MAX_LEN, complete, flags_for
from tests.helpers.engine import (
    DEVICE,
    EXACT,
    NO_LOOKUP,
    assert_best,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    logits_along,
    logits_of,
    prompt_without_ties,
    prompts_of,
    with_good_drafter,
)
from tests.helpers.models import block_heads
from tests.helpers.models.quantized import Source, mixed, modelslim
from tests.helpers.processes import process_group
from tests.helpers.routing import forget_routings
from tests.helpers.server import free_port, launch, serve
from tests.helpers.steps import assert_acceptance_is_due, steps_of_reply

slow = pytest.mark.slow


def slow_except_on(device):
    """The default suite runs on cpu and npu-sim side by side, and each takes one such case."""
    return [] if device == DEVICE else [slow]


def graph_stats(server):
    reply = httpx.post(f"{server.url}/collective_rpc", json={"method": "graph_stats"}, timeout=60)
    return reply.json()["results"]


@pytest.mark.parametrize(
    ("family", "k", "tp", "flags"),
    [
        pytest.param("deepseek", 3, 1, EP, id="mtp", marks=slow),
        pytest.param("deepseek", 3, 2, EP, id="mtp-tp", marks=slow_except_on("cpu")),
        pytest.param(
            "deepseek", 3, 2, [*EP, "--decode-context-parallel-size", 2], id="mtp-dcp", marks=slow
        ),
        pytest.param("deepseek", 3, 1, [*EP, "--enable-prefill-hold"], id="hold", marks=slow),
        pytest.param("deepseek", 3, 1, [*EP, "--enable-ep-weight-filter"], id="filter", marks=slow),
        pytest.param("deepseek", 0, 2, EP, id="one-token-steps", marks=slow),
        pytest.param("glm4_moe", 3, 2, EP, id="glm", marks=slow),
        pytest.param("qwen3_moe", 3, 2, EP, id="qwen3", marks=slow),
        pytest.param("glm5", 3, 1, EP, id="sparse", marks=slow),
        pytest.param("qwen3_5_moe", 3, 2, EP, id="hybrid", marks=slow),
        pytest.param("deepseek", 3, 2, [], id="split-experts", marks=slow),
    ],
)
def test_data_parallelism_equals_one_rank(zoo, tmp_path, family, k, tp, flags):
    assert_equals_one_rank(zoo, tmp_path, family, k, tp, flags)


@slow
@pytest.mark.skipif(DEVICE != "npu-sim", reason="only the rig counts operator calls")
def test_the_ranks_prove_dispatch_together_and_use_it(zoo, tmp_path):
    proof = dict(NPU_SPEC_WAYS="travel=dispatch", NPU_SPEC_PROOF_SECONDS="120")
    proof["VLLM_CACHE_ROOT"] = str(tmp_path / "cache")
    assert_equals_one_rank(zoo, tmp_path, "deepseek", 3, 1, EP, **proof)
    counts = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    # A worker's steps outnumber the trials of its child.
    assert sum(each["calls"].get("npu_moe_distribute_combine_v2", 0) > 50 for each in counts) == 2


def assert_equals_one_rank(zoo, tmp_path, family, k, tp, flags, **variables):
    if k:
        target, spec = with_good_drafter(zoo, family, k)
    else:  # Two MoE layers in a row pass each other a share of the tokens.
        target, spec = zoo.target(family, num_hidden_layers=3), None
    # (prompt length, output length, rank) of the requests that run together
    waves = [
        [(5, 30, 0)],
        [(1, 4, 0)],
        [(3, 60, 0), (90, 4, 1), (1, 25, 1), (20, 9, 1)],
        [(MAX_LEN - 3, 3, 1), (4, 40, 0)],
    ]
    waves = [[(prompts_of(n, seed=n)[0], *rest) for n, *rest in wave] for wave in waves]
    requests = [request for wave in waves for request in wave]
    prompts = [prompt for prompt, _, _ in requests]
    with engine(target, spec, max_model_len=MAX_LEN, **NO_LOOKUP) as llm:
        expected = generate(llm, prompts, [greedy(length) for _, length, _ in requests])
        accepted = sum(counters(llm)[1]) if spec else 0
    least = 15 if family == "qwen3_5_moe" else 30  # The hybrid head learns less in its time.
    assert accepted > least or not spec
    assert_greedy(target, prompts, expected)
    forget_routings()

    flags = [*flags, *DP, "--tensor-parallel-size", tp]
    flags += ["--per-request-spec-decode-metrics", "detailed", *DRAFTER_ALONE] if spec else []
    env = {"VLLM_SERVER_DEV_MODE": "1", "NPU_SIM_STATS_DIR": str(tmp_path)}
    with serve(tmp_path, *flags_for(target, spec), *flags, env=env | variables) as server:
        replies = []
        with ThreadPoolExecutor(4) as pool:
            for wave in waves:
                replies += pool.map(lambda request: complete(server, *request), wave)
                if len(wave) == 1:  # The idle rank has not kept this one from its graphs.
                    stats = graph_stats(server)[0]
                    assert stats["replays"] == stats["decode_steps"] > 0
        total = sum(server.metric("vllm:spec_decode_num_accepted_tokens_total"))
    outputs = [reply.choices[0].token_ids for reply in replies]
    assert list(map(len, outputs)) == list(map(len, expected))
    assert_greedy(target, prompts, outputs)
    if EXACT:  # In half precision, the two may part at a near tie.
        assert (outputs, total) == (expected, accepted)
    if spec:
        steps = [step for each in map(steps_of_reply, prompts, replies) for step in each]
        assert sum(step.accepted for step in steps) == total > least
        assert_acceptance_is_due(steps, good_drafter_logits(zoo, family))
    if DEVICE == "npu-sim":
        counts = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
        cards = sorted(each["card"] for each in counts if each["replays"])
        assert sorted(set(cards)) == list(range(2 * tp)) and (variables or len(cards) == 2 * tp)


@pytest.mark.parametrize(
    "tp", [pytest.param(1, marks=slow_except_on("npu-sim")), pytest.param(2, marks=slow)]
)
def test_ranks_that_share_experts_adapt_k_together(zoo, tmp_path, tp):
    target, spec = with_good_drafter(zoo, "deepseek", 3)
    flags = [*flags_for(target, spec), *DP, *EP, "--tensor-parallel-size", tp]
    flags += ["--additional-config", '{"npu_spec": {"adaptive": true}}']
    prompts, lengths, ranks = prompts_of(5, 3, 90, 20), [60, 60, 30, 40], [1, 0, 1, 1]
    with serve(tmp_path, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        replies = [complete(server, prompts[0], lengths[0], ranks[0])]  # beside an idle rank
        with ThreadPoolExecutor(3) as pool:
            replies += pool.map(partial(complete, server), prompts[1:], lengths[1:], ranks[1:])
        replies.append(complete(server, prompts[1], 60, 0))
        stats = graph_stats(server)[0]
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert_greedy(target, [*prompts, prompts[1]], [x.choices[0].token_ids for x in replies])
    assert len(stats["steps_by_k"]) >= 3 and min(accepted) > 0 and stats["replays"] > 10


@slow
def test_a_block_head_under_data_parallelism(zoo, tmp_path):
    target = zoo.target("qwen3_moe", num_hidden_layers=3)
    learnt, (other,) = prompt_without_ties(target), prompts_of(70)
    head = block_heads.z_lab(zoo, target, lesson=(learnt, 24, 3))
    flags = [*flags_for(target, drafted_by(head, 3, "dflash")), *DP, *EP]
    flags += ["--per-request-spec-decode-metrics", "detailed", *DRAFTER_ALONE]
    prompts, ranks = [learnt, other, learnt], [0, 0, 1]
    with serve(tmp_path, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        replies = [complete(server, learnt, 24, 0)]  # beside an idle rank
        stats = graph_stats(server)[0]
        assert stats["replays"] == stats["decode_steps"] > 0
        with ThreadPoolExecutor(2) as pool:
            replies += pool.map(partial(complete, server), prompts[1:], [24, 24], ranks[1:])
    assert_greedy(target, prompts, [reply.choices[0].token_ids for reply in replies])
    steps = [step for each in map(steps_of_reply, prompts, replies) for step in each]
    assert {step.accepted for step in steps} == {0, 1, 2, 3}
    drafter = partial(logits_along, partial(head.module.drafts, target.module))
    assert_acceptance_is_due(steps, drafter)


@slow
def test_w8a8_as_on_the_deployment_page(zoo, tmp_path):
    def ranks(name):  # Of the int8 layers, only attention splits its input among ranks.
        return 2 if "self_attn" in name else 1

    target = modelslim(Source(zoo, *zoo.with_mtp("deepseek", True)), mixed, ranks=ranks)
    flags = [*flags_for(target, {"method": "mtp", "num_speculative_tokens": 3}), *DP, *EP]
    flags += ["--tensor-parallel-size", 2, "--quantization", "ascend"]
    prompts, errors = prompts_of(1, 2, 3, 20), []
    with serve(tmp_path, *flags) as server:
        for rank, prompt in zip((0, 1, 0, 1), prompts, strict=True):
            choice = complete(server, prompt, 12, rank, logprobs=0).choices[0]
            expected = logits_of(target.module, prompt, choice.token_ids).log_softmax(-1)
            assert_best(expected, choice.token_ids, exact=False)  # as in w8a8.py
            found = zip(choice.token_ids, choice.logprobs.token_logprobs, expected, strict=True)
            errors += [abs(value - float(row[token])) for token, value, row in found]
        assert sum(server.metric("vllm:spec_decode_num_accepted_tokens_total")) > 10
    # The last bit of a float can flip an activation's rounding, so not all of them are exact.
    if EXACT:
        assert sum(error < 1e-4 for error in errors) >= len(errors) / 4
    assert median(errors) < (0.02 if EXACT else 0.15)


def assert_serves(server, target):
    prompts = prompts_of(2, 70)
    outputs = [complete(server, prompt, 20).choices[0].token_ids for prompt in prompts]
    assert_greedy(target, prompts, outputs)
    assert sum(server.metric("vllm:spec_decode_num_accepted_tokens_total")) > 10


def assert_a_dead_worker_ends_the_server(server, worker):
    stream = complete(server, [1, 2], MAX_LEN - 2, stream=True)
    next(stream)
    worker.kill()
    with pytest.raises(openai.APIError) as failure:
        list(stream)
    assert not isinstance(failure.value, openai.APITimeoutError)
    assert server.process.wait(timeout=90) is not None


def workers_under(pid):
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if "Worker" in "".join(child.cmdline()[:1])]


@pytest.mark.parametrize("family", [pytest.param("deepseek", marks=slow_except_on("npu-sim"))])
def test_two_nodes(zoo, tmp_path, family):
    target, spec = with_good_drafter(zoo, family, 3)
    flags = [*flags_for(target, spec), "--tensor-parallel-size", 2, "--nnodes", 2]
    flags += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    # On one host, the second node must be given the second card.
    second = {"CUDA_VISIBLE_DEVICES": "1", "ASCEND_RT_VISIBLE_DEVICES": "1"}
    with (
        launch(tmp_path, *flags, "--node-rank", 1, "--headless", env=second) as follower,
        serve(tmp_path, *flags, "--node-rank", 0) as server,
    ):
        assert_serves(server, target)
        assert_a_dead_worker_ends_the_server(server, workers_under(follower.process.pid)[0])


@pytest.fixture
def ray_cluster(tmp_path):
    """A Ray head that stays on this host. Yields the variables that join it."""
    pytest.importorskip("ray", reason="needs `uv run --group ray`")
    # Without a cluster file in its home, Ray asks the cloud metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").write_text(secrets.token_hex(32))
    port = free_port()
    env = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: use the loopback address.
    }
    cards = ["--resources", '{"NPU": 2}'] if "npu" in DEVICE else ["--num-gpus", "2"]
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", *cards]
    command += ["--node-ip-address", "127.0.0.1", "--port", str(port), "--num-cpus", "1"]
    command += ["--include-dashboard", "false", "--object-store-memory", str(200 << 20)]
    command += ["--min-worker-port", "0", "--max-worker-port", "0"]  # Its range may hold `port`.
    with process_group(command, env, tmp_path / "ray.log"):
        yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}


@slow
def test_ray(zoo, tmp_path, ray_cluster):
    target, spec = with_good_drafter(zoo, "deepseek", 3)
    flags = ["--tensor-parallel-size", 2, "--distributed-executor-backend", "ray"]
    with serve(tmp_path, *flags_for(target, spec), *flags, env=ray_cluster) as server:
        assert_serves(server, target)
        assert_a_dead_worker_ends_the_server(server, workers_under(os.getpid())[-1])
