"""A long answer from each generating route, as the `openai` and `anthropic` clients read it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import anthropic

from tests.helpers.server import REQUEST_SECONDS

# For the server: `open_requests` counts requests in its log, and some run in the background.
FLAGS, ENV = ["--enable-log-requests"], {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
TEXT, TOKENS = "Count to 500.", 150
MESSAGES = [{"role": "user", "content": TEXT}]


def calls(server, model):
    """By name, with the number of requests that each sends to the engine."""
    client = server.client
    claude = anthropic.Anthropic(
        base_url=server.url, api_key="none", timeout=REQUEST_SECONDS, max_retries=0
    )
    chat = dict(model=model, messages=MESSAGES, max_tokens=TOKENS)
    complete = partial(client.completions.create, model=model, prompt=TEXT, max_tokens=TOKENS)
    respond = partial(client.responses.create, model=model, input=TEXT, max_output_tokens=TOKENS)
    post = partial(client.post, cast_to=object)
    found = {
        "beam search": (1, partial(complete, n=2, extra_body={"use_beam_search": True})),
        "batch": (
            2,
            partial(post, "/chat/completions/batch", body=chat | {"messages": [MESSAGES] * 2}),
        ),
        "invocations": (1, partial(post, f"{server.url}/invocations", body=chat)),
        "background stream": (1, partial(read, partial(respond, background=True))),
    }
    for name, count, call in (
        ("completions", 1, complete),
        ("chat", 2, partial(client.chat.completions.create, **chat, n=2)),
        ("responses", 1, respond),
        ("messages", 1, partial(claude.messages.create, **chat)),
    ):
        found |= {name: (count, call), f"{name} stream": (count, partial(read, call))}
    return found


def read(call):
    return list(call(stream=True))[-1]


@contextmanager
def open_requests(server, model):
    """The engine must stand still. The body cuts them off, and each client must then know."""

    def added():
        return server.log.read_text().count("Added request")

    named, deadline = calls(server, model), time.monotonic() + REQUEST_SECONDS
    expected = added() + sum(count for count, _ in named.values())
    with ThreadPoolExecutor(len(named)) as pool:
        answers = {name: pool.submit(call) for name, (_, call) in named.items()}
        while added() < expected:
            assert time.monotonic() < deadline, [a.result() for a in answers.values() if a.done()]
            time.sleep(0.05)
        yield
    assert answers.pop("background stream").result().type == "response.incomplete"
    for name, answer in answers.items():
        if name.startswith(("responses", "messages")):
            assert "cut off" in str(answer.exception()), name
            assert "stream" in name or answer.exception().status_code == 503  # Clients retry it.
        else:
            reply = answer.result()
            choices = (reply if isinstance(reply, dict) else reply.model_dump())["choices"]
            assert {choice["finish_reason"] for choice in choices} == {"abort"}, name
