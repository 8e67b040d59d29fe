"""Prefill and decode apart, with several ranks, real servers, the router and Mooncake."""

import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.helpers.data_parallel import DRAFTER_ALONE
from tests.helpers.disaggregated import (
    MOONCAKE,
    assert_blocks_return,
    assert_load_fails,
    assert_only_replays,
    disaggregate,
    loopback_environment,
    route,
    run_on_mooncake,
    side,
    step_until,
    transfer_config,
)
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    DTYPE,
    NO_LOOKUP,
    assert_greedy,
    good_drafter_logits,
    greedy,
    prompts_of,
    stats_of,
    with_good_drafter,
)
from tests.helpers.processes import ROOT, process_group
from tests.helpers.server import Server, free_port, serve
from tests.helpers.steps import assert_acceptance_is_due, steps_of_reply

pytestmark = pytest.mark.slow
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="npu-sim has these on Mooncake")
on_cpu_or_mooncake = pytest.mark.skipif(
    DEVICE == "npu-sim" and not MOONCAKE, reason="npu-sim has these on Mooncake"
)
EXAMPLE = "examples/smollm2-135m-eagle3"
LENGTHS = 5, BLOCK + 3, 2 * BLOCK + 9


def assert_served(zoo, target, prefiller, decoder, seed, family="deepseek"):
    prompts, before = prompts_of(*LENGTHS, seed=seed), stats_of(decoder.llm)
    outputs = disaggregate(prefiller, decoder, prompts, [greedy(40)] * len(prompts))
    assert_greedy(target, prompts, outputs)
    assert_only_replays(stats_of(decoder.llm), before)
    assert sum(step.accepted for step in decoder.llm.steps) > 10
    assert_acceptance_is_due(decoder.llm.steps, good_drafter_logits(zoo, family))
    prompt, other = prompts_of(LENGTHS[-1], LENGTHS[-1], seed=seed + 10)
    assert_load_fails(prefiller, decoder, target, prompt, prefiller.prefill(other))


@on_cpu_or_mooncake
@pytest.mark.parametrize("family", ["deepseek", "glm5"])
def test_mla_crosses_between_unequal_tensor_parallel_sizes(zoo, family):
    target, spec = with_good_drafter(zoo, family, 3)
    with (
        side(target, spec, "kv_both", tensor_parallel_size=2, **NO_LOOKUP) as wide,
        side(target, spec, "kv_both") as narrow,
    ):
        assert_served(zoo, target, wide, narrow, seed=0, family=family)
        assert_served(zoo, target, narrow, wide, seed=1, family=family)


@on_cpu
def test_mla_crosses_under_context_parallelism(zoo):
    target, spec = with_good_drafter(zoo, "deepseek", 3)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with (
        side(target, spec, "kv_producer", **ranks) as prefiller,
        side(target, spec, "kv_consumer", **ranks, **NO_LOOKUP) as decoder,
    ):
        assert_served(zoo, target, prefiller, decoder, seed=0)


@on_cpu
def test_on_nixl_gqa_needs_equal_tensor_parallel_sizes(zoo, vllm_log):
    target, prompts = zoo.target(), prompts_of(*LENGTHS)
    with side(target, None, "kv_producer", tensor_parallel_size=2) as prefiller:
        with side(target, None, "kv_consumer", tensor_parallel_size=2) as decoder:
            outputs = disaggregate(prefiller, decoder, prompts, [greedy(6)] * len(prompts))
            assert_greedy(target, prompts, outputs)
            assert_only_replays(stats_of(decoder.llm))
        with side(target, None, "kv_consumer") as decoder:
            output = decoder.decode(prompts[0], prefiller.prefill(prompts[0]), prefiller)
    assert (list(output.token_ids), output.finish_reason) == ([], "error")
    assert "tensor_parallel_size=2" in vllm_log.text


def complete(server, prompt, max_tokens, rank, transfer):
    return server.client.completions.create(
        model="tiny",
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"ignore_eos": True, "return_token_ids": True, "kv_transfer_params": transfer},
        extra_headers={"X-data-parallel-rank": str(rank)},
    )


def graph_stats(server):
    return server.post("/collective_rpc", method="graph_stats")["results"][0]


@on_cpu_or_mooncake
def test_a_server_with_expert_parallelism_decodes_then_prefills_then_dies(zoo, tmp_path):
    target, spec = with_good_drafter(zoo, "deepseek", 3)
    config, env = transfer_config("kv_both"), loopback_environment()
    flags = [
        *(target.path, "--served-model-name", "tiny", "--dtype", DTYPE),
        *("--speculative-config", json.dumps(spec), "--kv-transfer-config", json.dumps(config)),
        *("--data-parallel-size", 2, "--data-parallel-address", "127.0.0.1"),
        *("--api-server-count", 1, "--enable-expert-parallel", "--max-model-len", 320),
        *("--kv-cache-memory-bytes", "64M", "--cudagraph-capture-sizes", 16, "--max-num-seqs", 4),
        *("--per-request-spec-decode-metrics", "detailed", *DRAFTER_ALONE),
    ]

    def prefill_there(prompt, rank):
        first, second = route(f"{config['engine_id']}_dp{rank}", env)
        return second(complete(server, prompt, 1, rank, first).kv_transfer_params)

    with (
        serve(tmp_path, *flags, env=env | {"VLLM_SERVER_DEV_MODE": "1"}) as server,
        side(target, spec, "kv_both", "recompute") as here,
        ThreadPoolExecutor(3) as pool,
    ):
        prompts = prompts_of(*LENGTHS)
        calls = [
            pool.submit(complete, server, prompt, 16, number % 2, here.prefill(prompt))
            for number, prompt in enumerate(prompts)
        ]
        step_until(lambda: all(call.done() for call in calls), here)
        replies = [call.result() for call in calls]
        assert_greedy(target, prompts, [reply.choices[0].token_ids for reply in replies])
        assert_only_replays(graph_stats(server))
        steps = [step for each in map(steps_of_reply, prompts, replies) for step in each]
        assert sum(step.accepted for step in steps) > 10
        assert_acceptance_is_due(steps, good_drafter_logits(zoo, "deepseek"))

        before, (*prompts, last) = stats_of(here.llm), prompts_of(40, 150, 150, seed=1)
        for rank, prompt in enumerate(prompts):
            output = here.decode(prompt, prefill_there(prompt, rank))
            assert_greedy(target, [prompt], [list(output.token_ids)])
        assert_only_replays(stats_of(here.llm), before)

        # Stopped first, so that the transfer is under way when it dies.
        transfer, parent = prefill_there(last, 1), psutil.Process(server.process.pid)
        processes = [parent, *parent.children(recursive=True)]
        for process in processes:
            process.suspend()
        name = here.submit(last, transfer, greedy())
        for _ in range(20):
            here.step()
            time.sleep(0.01)
        assert here.holds_blocks() and not here.scheduler.running
        for process in processes:
            process.kill()
        step_until(lambda: name in here.results, here)
        assert_greedy(target, [last], [list(here.results[name].outputs[0].token_ids)])
        assert stats_of(here.llm)["prefill_steps"] > before["prefill_steps"]
        assert_blocks_return(here)


def free_ports(count):
    """The first of so many in a row."""
    while True:
        first = free_port()
        with suppress(OSError, OverflowError), ExitStack() as taken:
            for port in range(first, first + count):
                taken.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def leaves(tree):
    if isinstance(tree, dict):
        tree = sorted(item for item in tree.items() if item[1] is not None)
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def choices_of(server, fields):
    """All that the choices say, as a flat list. A stream's chunks may be cut anywhere."""
    client = server.client.chat if "messages" in fields else server.client
    own = {name: fields[name] for name in ("messages", "prompt", "stream") if name in fields}
    reply = client.completions.create(model=EXAMPLE, extra_body={"temperature": 0} | fields, **own)
    if not fields.get("stream"):
        return leaves(reply.model_dump()["choices"])
    parts = [c.logprobs.model_dump() for chunk in reply for c in chunk.choices if c.logprobs]
    return leaves({name: [part[name] for part in parts if part[name]] for name in parts[0]})


@on_cpu
@pytest.mark.skipif(not find_spec("vllm_router"), reason="needs the dependency group router")
def test_the_example_answers_as_one_server(tmp_path):
    port, log = free_ports(6), tmp_path / "example.log"
    env = {
        "PORT": str(port),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    question = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]

    def ask(server, **options):
        create = server.client.chat.completions.create
        return create(model=EXAMPLE, messages=question, max_tokens=32, **options)

    with process_group([ROOT / "examples/disaggregated/serve.sh"], env, log) as process:
        router, prefiller, decoder = (
            Server(process, f"http://127.0.0.1:{port + n}", log).wait_until_ready()
            for n in range(3)
        )
        cases = [{"temperature": 0}, {"temperature": 0.8, "seed": 1}]
        texts = [ask(router, **case).choices[0].message.content for case in cases]
        chunks = ask(router, stream=True, **cases[0])
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == texts[0]
        assert_only_replays(graph_stats(decoder))
        assert sum(decoder.metric("vllm:spec_decode_num_accepted_tokens_total")) > 10
        # Without the router's parameters, the prefiller is an ordinary server.
        assert [ask(prefiller, **case).choices[0].message.content for case in cases] == texts

        chat = {"messages": question, "logprobs": True, "top_logprobs": 1}
        text = {"prompt": "The capital of France is", "logprobs": 1}
        for fields in (
            *(text | {"echo": True, "max_tokens": count} for count in (0, 1, 5)),
            *(text | {"echo": True, "max_tokens": count, "stream": True} for count in (1, 5)),
            text | {"echo": True, "max_tokens": 1, "prompt": ["One, two", "A B C D", "Yes"]},
            text | {"echo": True, "max_tokens": 2, "n": 2, "temperature": 0.8, "seed": 1},
            text | {"max_tokens": 3, "prompt": ["One, two", "A B C D"]},
            text | {"max_tokens": 3, "prompt_logprobs": 1},
            text | {"max_tokens": 3},
            *(chat | {"max_tokens": count, "prompt_logprobs": 1} for count in (1, 5)),
            chat | {"max_tokens": 3, "echo": True},
            chat | {"max_tokens": 3, "stream": True},
        ):
            alone = pytest.approx(choices_of(prefiller, fields), abs=1e-3)
            assert choices_of(router, fields) == alone, fields


@pytest.mark.skipif(DEVICE != "npu-sim" or MOONCAKE, reason="Mooncake is Ascend's connector")
def test_all_of_it_on_mooncake():
    run_on_mooncake(*sorted(Path(__file__).parent.glob("test_connector*.py")))
