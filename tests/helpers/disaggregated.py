"""Prefillers and decoders in this process, with the test as their router."""

import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest
from vllm import envs
from vllm.distributed.kv_transfer import kv_transfer_state

from tests.helpers.drafts import read_rows
from tests.helpers.engine import DEVICE, DTYPE, assert_greedy, engine, greedy, stats_of
from tests.helpers.processes import ROOT
from tests.helpers.server import free_port
from vllm_npu_spec.devices import get_device

MOONCAKE = os.environ.get("TEST_CONNECTOR") == "mooncake"
PATIENCE = 120  # seconds, after which a wait counts as a hang
NAMES = (f"transfer-{number}" for number in count())


def run_on_mooncake(*selection):
    """Run those tests in a child. With REQUIRE_MOONCAKE set, as in .ci/run, it is never skipped."""
    loads = subprocess.run([sys.executable, "-c", "import mooncake.engine"], capture_output=True)
    if loads.returncode:
        give_up = pytest.fail if os.environ.get("REQUIRE_MOONCAKE") else pytest.skip
        reason = loads.stderr.decode().splitlines()[-1]
        give_up(f"needs the dependency group mooncake-tcp and its system libraries: {reason}")
    command = [sys.executable, "-m", "pytest", *selection, "-m", "", "--device", DEVICE, "-q"]
    command += ["--dtype", DTYPE, "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    env = os.environ | {"TEST_CONNECTOR": "mooncake"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:]


def transfer_config(role, policy="fail", lease=10 * PATIENCE):
    """The lease is so long that only the decoder's word frees the prefiller's blocks."""
    extra = {"kv_lease_duration": lease} | (
        {"mooncake_protocol": "tcp"} if MOONCAKE else {"num_threads": 0}
    )
    return {
        "kv_connector": "MooncakeConnector" if MOONCAKE else "NixlConnector",
        "kv_role": role,
        "engine_id": str(uuid.uuid4()),
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": extra,
    }


def loopback_environment():
    return {
        "UCX_NET_DEVICES": "lo",
        "UCX_MODULES": "^ib",  # With the host's RDMA drivers too, NIXL crashes as Python exits.
        "UCX_TLS": "tcp",  # Shared memory would let a decoder read from a stopped prefiller.
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(free_port()),
    }


def route(engine_id, env):
    """As vllm-router: the prefiller's parameters, and the decoder's from the prefiller's answer."""
    if not MOONCAKE:
        empty = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host"])
        return {"do_remote_decode": True, "do_remote_prefill": False, **empty}, dict
    shared = {"transfer_id": str(uuid.uuid4())}
    second = {
        "do_remote_prefill": True,
        "remote_engine_id": engine_id,
        "remote_bootstrap_addr": f"http://127.0.0.1:{env['VLLM_MOONCAKE_BOOTSTRAP_PORT']}",
    }
    return shared | {"do_remote_decode": True}, lambda answer: shared | second


class Side:
    def __init__(self, llm, engine_id, env):
        self.llm, self.engine_id, self.env, self.results = llm, engine_id, env, {}
        self.scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def submit(self, prompt, transfer, params, salt=None):
        name, params = next(NAMES), params.clone()
        params.extra_args = {"kv_transfer_params": transfer}
        inputs = {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {})
        self.llm.llm_engine.add_request(name, inputs, params)
        return name

    def step(self):
        for output in self.llm.llm_engine.step():
            if output.finished:
                self.results[output.request_id] = output

    def prefill(self, prompt, params=None, salt=None):
        """Return the decoder's `kv_transfer_params`."""
        first, second = route(self.engine_id, self.env)
        name = self.submit(prompt, first, params or greedy(1), salt)
        step_until(lambda: name in self.results, self)
        return second(self.results[name].kv_transfer_params)

    def decode(self, prompt, transfer, *peers, params=None, salt=None):
        name = self.submit(prompt, transfer, params or greedy(), salt)
        step_until(lambda: name in self.results, self, *peers)
        return self.results[name].outputs[0]

    def holds_blocks(self):
        return bool(self.scheduler.requests or self.scheduler.get_kv_cache_usage())


def without_progress_thread():
    """NIXL's would keep a core busy for each engine. Steps make the progress in its place."""
    if MOONCAKE:
        return nullcontext()
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    quiet = partial(base_worker.nixl_agent_config, enable_prog_thread=False)
    return patch.object(base_worker, "nixl_agent_config", quiet)


@contextmanager
def side(target, spec, role, policy="fail", lease=10 * PATIENCE, answers_idle=False, **options):
    """vLLM keeps one connector and one reading of the environment for a whole process.

    Its process groups go when any engine stops: the others then rest until a new one starts.
    """
    config, env = transfer_config(role, policy, lease), loopback_environment()
    options = {"batch_sizes": [8], "kv_transfer_config": config} | options
    envs.disable_envs_cache()
    with (
        patch.dict(os.environ, env),
        patch.dict(get_device().connectors, NixlConnector={}),  # npu-sim's tensors are the CPU's
        nullcontext() if answers_idle else without_progress_thread(),
        engine(target, spec, **options) as llm,
    ):
        connector = kv_transfer_state._KV_CONNECTOR_AGENT
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        try:
            yield Side(llm, options["kv_transfer_config"].get("engine_id"), env)
        finally:
            kv_transfer_state._KV_CONNECTOR_AGENT = connector


def step_until(done, *sides):
    deadline = time.monotonic() + PATIENCE
    while not done():
        assert time.monotonic() < deadline, "the engines hang"
        for each in sides:
            each.step()
        time.sleep(0.002)  # for the transports' threads


def assert_blocks_return(*sides):
    step_until(lambda: not any(each.holds_blocks() for each in sides), *sides)


def assert_load_fails(prefiller, decoder, target, prompt, transfer, **options):
    """Under the policy `fail`. A plain request then shows that the decoder kept none of it."""
    output = decoder.decode(prompt, transfer, prefiller, **options)
    assert (list(output.token_ids), output.finish_reason) == ([], "error")
    assert_blocks_return(prefiller, decoder)
    output = decoder.decode(prompt, None, params=greedy(4), **options)
    assert_greedy(target, [prompt], [list(output.token_ids)])


def assert_only_replays(stats, before=None):
    """A prompt with more than one token left to compute would count as a prefill."""
    names = "prefill_steps", "decode_steps", "replays"
    prefills, decodes, replays = (stats[name] - (before or {}).get(name, 0) for name in names)
    assert prefills == 0
    assert replays == decodes > 0


def disaggregate(prefiller, decoder, prompts, params):
    """Each request arrives once the one before it decodes. Return their tokens."""
    names = []

    def has_started():
        running = (request.request_id for request in decoder.scheduler.running)
        return names[-1] in decoder.results or any(r.startswith(f"{names[-1]}-") for r in running)

    for prompt, each in zip(prompts, params, strict=True):
        names.append(decoder.submit(prompt, prefiller.prefill(prompt), each))
        step_until(has_started, prefiller, decoder)
    step_until(lambda: all(name in decoder.results for name in names), prefiller, decoder)
    assert_blocks_return(prefiller, decoder)
    return [list(decoder.results[name].outputs[0].token_ids) for name in names]


def drafts_after_transfer(prefiller, decoder, target, prompt):
    """The decoder's text and drafts after each step of one request."""
    name, states = decoder.submit(prompt, prefiller.prefill(prompt), greedy(8)), []

    def is_done():
        states.extend(decoder.llm.collective_rpc(read_rows)[0].values())
        return name in decoder.results

    step_until(is_done, decoder, prefiller)
    assert_only_replays(stats_of(decoder.llm))
    assert_greedy(target, [prompt], [list(decoder.results[name].outputs[0].token_ids)])
    assert states
    return states
