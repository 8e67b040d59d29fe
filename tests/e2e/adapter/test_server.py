"""The README's first command, as the `openai` client sees it."""

import json
import os

import openai
import pytest

from tests.helpers import routes
from tests.helpers.engine import DEVICE
from tests.helpers.server import REQUEST_SECONDS, serve

MODEL = "examples/smollm2-135m-eagle3"
QUESTION = [{"role": "user", "content": "Explain in a few sentences why the sky is blue."}]
MARKERS = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}  # 3 tokens each
LAMP = {
    "name": "switch_lamp",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"on": {"type": "boolean"}},
        "required": ["on"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += [
        "--structured-outputs-config",
        '{"backend": "xgrammar", "disable_any_whitespace": true}',
    ]
    flags += ["--reasoning-config", json.dumps(MARKERS)]
    if DEVICE == "npu-sim":  # The rig is slow, and its CPU emulates half precision.
        flags += ["--max-num-seqs", 1, "--max-model-len", 256, "--dtype", "float32"]
        flags += ["--kv-cache-memory-bytes", "64M"]
    env = routes.ENV | {"NPU_SIM_STATS_DIR": str(folder)}
    with serve(folder, MODEL, *flags, *routes.FLAGS, env=env) as server:
        yield server


def chat(server, messages=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 32} | options
    return server.client.chat.completions.create(model=MODEL, messages=messages, **options)


def test_chat_streams_and_reports_acceptance(server):
    text = chat(server).choices[0].message.content
    assert "blue" in text
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True)) == text
    )
    first, second, third = server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total")
    assert first >= second >= third and second > 0
    (drafts,), steps = server.metric("vllm:spec_decode_num_drafts_total"), server.steps()
    assert steps["replayed"] >= drafts and set(steps) <= {"replayed", "eager_prefill"}


def test_copied_drafts_are_counted(server):
    line = "Zorvath quells the Ximbrian fjord at 4:17, "
    before = server.metric("vllm:npu_spec_copied_tokens_total")
    reply = server.client.completions.create(
        model=MODEL, prompt=line * 3, max_tokens=32, temperature=0
    )
    assert line.strip() in reply.choices[0].text
    assert 10 < server.metric("vllm:npu_spec_copied_tokens_total")[0] - before[0] < 32


def test_a_streamed_completion_with_echo_and_logprobs(server):
    create = server.client.completions.create
    request = dict(model=MODEL, prompt="The capital of France is", max_tokens=6, seed=1, top_p=0.9)
    echoed = create(**request, echo=True, logprobs=1).choices[0]
    streamed = "".join(chunk.choices[0].text for chunk in create(**request, stream=True))
    assert echoed.text.startswith(request["prompt"] + streamed[:3]) and streamed
    first, *rest = echoed.logprobs.token_logprobs
    assert first is None and len(rest) > 5 and max(rest) <= 0


def test_a_tool_call(server):
    reply = chat(
        server,
        [{"role": "user", "content": "Switch the lamp on."}],
        tools=[{"type": "function", "function": LAMP}],
        tool_choice={"type": "function", "function": {"name": "switch_lamp"}},
        max_tokens=64,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(json.loads(call.function.arguments)["on"], bool)


def test_a_thinking_budget_under_sampling(server):
    extra = {"thinking_token_budget": 5, "ignore_eos": True, "return_token_ids": True}
    reply = server.client.completions.create(
        model=MODEL, prompt="Why?\n<think>", max_tokens=8, seed=1, extra_body=extra
    )
    ending = server.post("/detokenize", tokens=reply.choices[0].token_ids[5:])
    assert ending["prompt"] == "</think>"


def test_a_refused_option_is_a_400_and_the_server_goes_on(server):
    with pytest.raises(openai.BadRequestError, match="does not support extra_args"):
        chat(server, extra_body={"vllm_xargs": {"anything": 1}})
    assert chat(server, max_tokens=3).choices[0].message.content


@pytest.mark.skipif(DEVICE != "npu-sim", reason="only the rig counts operator calls")
def test_only_the_worker_uses_the_npu(server, folder):
    chat(server, max_tokens=8)
    counts = {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}
    assert not counts.pop(server.process.pid, {}).get("calls")
    (worker,) = (each for each in counts.values() if each["calls"])
    per_replay = 30 + 3  # the target's layers, and the head's one layer in three passes
    is_steady = os.environ["NPU_SPEC_WAYS"].rpartition(",attention=")[2].startswith("masked")
    assert is_steady or worker["task_updates"] == per_replay * worker["replays"]
    assert (
        worker["calls"]["npu_fused_infer_attention_score_v2"] > per_replay * worker["replays"] > 0
    )
    assert worker["aten_ops_checked"] > 0


def test_sigterm_marks_the_open_answers_of_every_route_and_ends_the_server(server):
    """Last, as it stops the server."""
    begun = server.client.responses.create(
        model=MODEL, input=QUESTION, temperature=0, max_output_tokens=200, stream=True
    )
    next(event for event in begun if event.type == "response.output_text.delta")
    server.suspend_engine()
    with routes.open_requests(server, MODEL):
        server.process.terminate()
    with pytest.raises(openai.APIError, match="cut off"):
        list(begun)
    assert server.process.wait(REQUEST_SECONDS) == 0
