"""`vllm serve` with a drafter and no tuning flag, as in the README, and each of its routes."""

import json
import signal
import time

import httpx
import pytest

from tests.helpers import routes
from tests.helpers.engine import EXACT_BY_DEFAULT, assert_greedy, drafted_by, prompts_of
from tests.helpers.models import heads
from tests.helpers.models.targets import EXTRA_TOKEN, make_tokenizer
from tests.helpers.server import REQUEST_SECONDS, serve
from vllm_npu_spec.adapter.refusals.calls import WEIGHT_ROUTES

# These stop the engine on purpose, until the second route is called.
UNDONE_BY = {"/pause": "/resume", "/sleep": "/wake_up", "/sleep?level=0": "/wake_up"}
DRAIN_SECONDS = 4


@pytest.fixture(scope="module")
def target(zoo):
    return zoo.with_larger_tokenizer(zoo.target("qwen3", num_hidden_layers=4))


@pytest.fixture(scope="module")
def server(zoo, target, tmp_path_factory):
    head, folder = heads.speculators(zoo, target), tmp_path_factory.mktemp("defaults")
    # vLLM lets a head name only a published target, so this one cannot go without the flag.
    spec = "--speculative-config", json.dumps(drafted_by(head, 3, "eagle3"))
    flags = *routes.FLAGS, "--shutdown-timeout", DRAIN_SECONDS
    env = routes.ENV | {"VLLM_SERVER_DEV_MODE": "1"}
    with serve(folder, target.path, *spec, *flags, env=env) as server:
        yield server


def complete(server, **options):
    body = {"prompt": [1, 2, 3], "max_tokens": 6, "return_token_ids": True, "ignore_eos": True}
    return httpx.post(f"{server.url}/v1/completions", json=body | options, timeout=60)


def assert_serves(server, target):
    (prompt,) = prompts_of(5)
    tokens = complete(server, prompt=prompt, temperature=0).json()["choices"][0]["token_ids"]
    assert len(tokens) == 6
    assert_greedy(target, [prompt], [tokens], EXACT_BY_DEFAULT)


def test_it_serves_with_every_step_a_replay(server, target):
    assert_serves(server, target)
    assert len(complete(server).json()["choices"][0]["token_ids"]) == 6  # which samples
    assert sum(server.metric("vllm:spec_decode_num_drafts_total")) > 0
    reply = httpx.post(f"{server.url}/collective_rpc", json={"method": "graph_stats"}, timeout=60)
    (stats,) = reply.json()["results"]
    assert stats["replays"] == stats["decode_steps"] > 0


def test_an_idle_server_is_ready(server):
    assert httpx.get(f"{server.url}/health_generate", timeout=60).status_code == 200


def test_after_any_route_the_next_completion_works(server, target):
    paths = json.loads(server.get("/openapi.json"))["paths"]
    calls = [(method, path) for path, methods in paths.items() for method in methods]
    assert {"/sleep", "/release_kv_cache_memory", "/pause", "/health_generate"} <= set(paths)
    for method, path in (*calls, ("post", "/sleep?level=0")):
        reply = httpx.request(method, server.url + path, json={}, timeout=60)
        if path in UNDONE_BY:
            assert reply.status_code == 200
            assert httpx.post(server.url + UNDONE_BY[path], timeout=60).status_code == 200
        elif path in WEIGHT_ROUTES:
            assert reply.status_code == 400
            assert "--weight-transfer-config" in reply.json()["error"]["message"]
        # vLLM itself answers so, as the engine is not paused.
        assert reply.status_code != 500 or path == "/release_kv_cache_memory", (path, reply.text)
        assert complete(server, max_tokens=1).status_code == 200, path
    assert_serves(server, target)


A, B = make_tokenizer().encode("ab")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(bad_words=[EXTRA_TOKEN, f"a{EXTRA_TOKEN}", f"{EXTRA_TOKEN}a"]), set(range(259))),
        (dict(allowed_token_ids=[A], bad_words=["a"]), "bans every one of allowed_token_ids from"),
        (dict(allowed_token_ids=[A, B], bad_words=["ab", "aa"]), f"after the tokens [{A}]"),
        (dict(allowed_token_ids=[A, B], bad_words=["a", "ab", "aa"]), {B}),
        (dict(allowed_token_ids=[9, 10], repetition_penalty=1e-46), {9, 10}),
        (dict(allowed_token_ids=[9, 10], repetition_penalty=1e46), {9, 10}),
        (dict(allowed_token_ids=[9, 10], logit_bias={7: 1e39}), {9, 10}),
        (dict(top_k=10**30), "top_k"),
        (dict(top_k=2**63 - 1), set(range(259))),
        (dict(prompt=f"a{EXTRA_TOKEN}"), "out of vocabulary"),
    ],
)
def test_an_extreme_request_gets_allowed_tokens_or_a_400(server, target, options, expected):
    for temperature in (0, 1):
        reply = complete(server, temperature=temperature, **options)
        if reply.status_code == 200 and "top_k" in options and not temperature:
            continue  # vLLM drops the cut-offs of a greedy request.
        if isinstance(expected, str):
            assert reply.status_code == 400 and expected in reply.json()["error"]["message"]
        else:
            tokens = reply.json()["choices"][0]["token_ids"]
            assert len(tokens) == 6 and set(tokens) <= expected
    assert_serves(server, target)


def test_a_grammar_that_other_options_leave_no_token_ends_in_an_error(server, target):
    """Token 0, which is `!`, fits the grammar and not the list."""
    options = dict(structured_outputs={"regex": "[!-#]{6}"}, allowed_token_ids=[A])
    assert complete(server, ignore_eos=False, **options).status_code == 500
    assert_serves(server, target)


@pytest.mark.parametrize("path", ["/pause?mode=abort", "/sleep?level=0", "/abort_requests"])
def test_an_aborted_answer_is_not_taken_for_a_whole_one(server, target, path):
    responses = server.client.responses
    server.post("/pause?mode=keep")
    try:
        stored = responses.create(model=target.path, input=routes.TEXT, background=True)
        while f"Added request {stored.id}" not in server.log.read_text():
            time.sleep(0.05)
        with routes.open_requests(server, target.path):
            server.post(path)
    finally:
        server.post(UNDONE_BY.get(path, "/resume"))
    assert responses.retrieve(stored.id).status == "incomplete"
    assert_serves(server, target)


@pytest.mark.parametrize(
    "option",
    [
        dict(logit_bias={A: 100}),
        dict(bad_words=["a"]),
        dict(min_tokens=2),
        dict(presence_penalty=1),
        dict(frequency_penalty=1),
        dict(repetition_penalty=2),
        dict(stop="a"),
        dict(stop_token_ids=[A]),
        dict(structured_outputs={"regex": "a+"}),
        dict(response_format={"type": "json_object"}),
        dict(vllm_xargs={"anything": 1}),
    ],
    ids=lambda option: next(iter(option)),
)
def test_beam_search_refuses_what_it_would_drop(server, option):
    body = dict(use_beam_search=True, n=2, max_tokens=3) | option
    for path, prompt in (
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": routes.MESSAGES}),
        ("/invocations", {"prompt": "a"}),
    ):
        reply = httpx.post(server.url + path, json=body | prompt, timeout=60)
        assert reply.status_code == 400, path
        assert f"Beam search cannot apply {next(iter(option))}." in reply.json()["error"]["message"]


def test_beam_search_takes_options_that_ask_for_nothing(server):
    idle = dict(logit_bias={}, stop=None, presence_penalty=0, repetition_penalty=1, seed=1)
    plain, padded = (
        [c["token_ids"] for c in complete(server, use_beam_search=True, n=2, **o).json()["choices"]]
        for o in ({}, idle | {"response_format": {"type": "text"}})
    )
    assert plain == padded and len(plain) == 2
    biased = complete(server, use_beam_search=False, logit_bias={A: 100})
    assert biased.json()["choices"][0]["token_ids"] == [A] * 6


def test_new_requests_get_a_503_and_an_open_one_ends_at_the_shutdown_timeout(server, target):
    """Last, as it stops the server."""
    server.suspend_engine()
    request = {"model": target.path, "prompt": [1, 2]}
    stream = server.client.completions.create(**request, stream=True)
    before, signalled = len(server.log.read_text()), time.monotonic()
    server.process.send_signal(signal.SIGINT)

    with httpx.Client(base_url=server.url, timeout=REQUEST_SECONDS) as client:
        while client.get("/health").status_code == 200:
            time.sleep(0.05)
        late = client.post("/v1/completions", json=request)
        assert late.status_code == client.get("/health").status_code == 503
        assert "shutting down" in late.json()["error"]["message"]
        assert client.get("/metrics").status_code == 200
    assert list(stream)[-1].choices[0].finish_reason == "abort"
    assert time.monotonic() - signalled > DRAIN_SECONDS - 0.5
    assert server.process.wait(REQUEST_SECONDS) == 0
    assert "Traceback" not in server.log.read_text()[before:]
