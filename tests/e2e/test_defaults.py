"""`vllm serve` with a drafter and no tuning flag, as in the README, and each of its routes."""

import json

import httpx
import pytest

from tests.e2e.engine import EXACT_BY_DEFAULT, assert_greedy, drafted_by, prompts_of
from tests.e2e.server import serve
from tests.models import heads
from tests.models.targets import EXTRA_TOKEN, make_tokenizer
from vllm_npu_spec.config.calls import REFUSED_ROUTES

# These stop the engine on purpose, until the second route is called.
UNDONE_BY = {"/pause": "/resume", "/sleep?level=0": "/wake_up"}


@pytest.fixture(scope="module")
def target(zoo):
    return zoo.with_larger_tokenizer(zoo.target("qwen3", num_hidden_layers=4))


@pytest.fixture(scope="module")
def server(zoo, target, tmp_path_factory):
    head, folder = heads.speculators(zoo, target), tmp_path_factory.mktemp("defaults")
    # vLLM lets a head name only a published target, so this one cannot go without the flag.
    spec = "--speculative-config", json.dumps(drafted_by(head, 3, "eagle3"))
    with serve(folder, target.path, *spec, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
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
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert {"/sleep", "/release_kv_cache_memory", "/pause", "/health_generate"} <= set(paths)
    for method, path in (*routes, ("post", "/sleep?level=0"), ("post", "/sleep?level=2")):
        reply = httpx.request(method, server.url + path, json={}, timeout=60)
        if path in UNDONE_BY:
            assert reply.status_code == 200
            assert httpx.post(server.url + UNDONE_BY[path], timeout=60).status_code == 200
        elif path.partition("?")[0] in REFUSED_ROUTES:
            assert reply.status_code == 400
            assert "does not support" in reply.json()["error"]["message"]
        assert reply.status_code != 500, (path, reply.text)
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
        (dict(top_k=10**30), "top_k does not fit in 64 bits"),
        (dict(top_k=2**63), set(range(259))),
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
