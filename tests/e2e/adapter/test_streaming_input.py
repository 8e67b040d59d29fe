"""Streaming input: one request that takes several inputs, and answers each."""

import asyncio
import re

import pytest
from vllm import AsyncEngineArgs, EngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine.async_llm import AsyncLLM

from tests.helpers.engine import (
    BLOCK,
    DTYPE,
    EXACT,
    assert_greedy,
    drafted_by,
    engine,
    greedy,
    logits_of,
    prompts_of,
    worker_of,
)
from tests.helpers.margins import HALF_MARGIN
from tests.helpers.models.hybrid import hybrid_with_mtp
from tests.helpers.oracle import TOKENIZER, assert_sampled
from tests.helpers.sessions import Client

slow = pytest.mark.slow
ROWS = 2


class OwnScheduler(AsyncScheduler):
    """As a user would write one."""

    added = 0

    def add_request(self, request):
        self.added += 1
        super().add_request(request)


@pytest.fixture(
    scope="class",
    params=[
        "hybrid-own-async",
        "llama-sync",
        pytest.param("hybrid-sync", marks=slow),
        pytest.param("llama-async", marks=slow),
    ],
)
def llm(zoo, request):
    """Two rows and five blocks, and a drafter whose drafts often pass an answer's end."""
    target, spec = zoo.target(), drafted_by(zoo.noisy(), 3)
    if "hybrid" in request.param:
        target, _ = hybrid_with_mtp(zoo, "qwen3_5")
        spec = {"method": "mtp", "num_speculative_tokens": 3}
    options = dict(max_num_seqs=ROWS, max_model_len=4 * BLOCK, num_gpu_blocks_override=6)
    options["async_scheduling"] = "async" in request.param
    if "own" in request.param:
        options["scheduler_cls"] = f"{__name__}.OwnScheduler"
    with engine(target, spec, batch_sizes=[ROWS], **options) as llm:
        yield llm


@pytest.fixture
def client(llm):
    client = Client(llm)
    yield client
    client.close()
    assert not worker_of(llm).runner.requests
    assert client.scheduler.kv_cache_manager.usage == 0


def matching(regex, **options):
    grammar = StructuredOutputsParams(regex=regex)
    return SamplingParams(temperature=0, max_tokens=12, structured_outputs=grammar, **options)


class TestSessions:
    def test_inputs_during_an_answer_and_after_a_pause(self, client):
        first, second, third = prompts_of(9, 2, 5)
        client.send("session", first)
        client.send("session", second)
        client.run()
        client.send("session", third)
        client.run()
        client.assert_greedy()
        if client.scheduler.scheduler_config.scheduler_cls:
            assert client.scheduler.added >= 3

    def test_a_session_beside_two_plain_requests(self, client):
        first, second, *plain = prompts_of(9, 4, 5, 6)
        client.send("session", first)
        client.send("session", second)
        for index, prompt in enumerate(plain):
            client.send(f"plain{index}", prompt, greedy(30), resumable=False)
        client.run()
        client.assert_greedy()

    def test_sessions_that_need_each_others_blocks(self, client):
        """Each holds two of the five blocks while it waits, and then needs four."""
        for _ in range(2):
            for name in "ab":
                (prompt,) = prompts_of(BLOCK + BLOCK // 2, seed=ord(name))
                client.send(name, prompt)
            client.run()
        client.assert_greedy()

    def test_a_session_that_is_preempted_and_one_that_is_aborted(self, client):
        prompts = iter(prompts_of(2 * BLOCK - 9, 2 * BLOCK - 7, 3, 4, 5, 6, seed=1))
        client.send("plain", next(prompts), greedy(24), resumable=False)
        for name in ("session", "session", "aborted", "aborted"):
            client.send(name, next(prompts), greedy(16))
        client.send("late", next(prompts), resumable=False)
        session = client.scheduler.requests["session"]
        for _ in range(500):
            if client.answers["aborted"]:
                break
            client.step()
        client.abort("aborted")
        client.run()
        assert session.num_preemptions
        client.assert_greedy()

    def test_each_input_has_its_own_grammar(self, client):
        patterns = "[ab]{3}", "[ab]{3}", "[0-9]{5}", None, "x[yz]{2}"
        for name, together in (("queued", True), ("paused", False)):
            client.send(name, [5], greedy(3))
            for pattern, prompt in zip(patterns, prompts_of(*[3] * 5), strict=True):
                if not together:
                    client.run()
                client.send(name, prompt, pattern and matching(pattern))
            client.run()
            for pattern, (text, answer) in zip(patterns, [*client.turns(name)][1:], strict=True):
                if pattern:
                    assert re.fullmatch(pattern + "<end>", TOKENIZER.decode(answer))
                else:
                    assert_greedy(client.llm.checkpoint, [text], [answer])

    def test_each_input_has_its_own_sampling(self, client):
        params = [
            greedy(9, logit_bias={7: 100}, stop_token_ids=[7]),
            greedy(7, temperature=0.9, top_k=20, seed=3, frequency_penalty=1.5),
            greedy(4, allowed_token_ids=[8, 9, 10]),
        ]
        for prompt, each in zip(prompts_of(4, 1, 3), params, strict=True):
            client.send("session", prompt, each)
        client.run()
        for (text, answer), each in zip(client.turns("session"), params, strict=True):
            assert_sampled(client.llm.checkpoint, text, answer, each)
        ends = [output for output in client.outputs["session"] if output.finished]
        assert [output.stop_reason for output in ends] == [7, None, None]
        assert [len(answer) for answer in client.answers["session"]] == [1, 7, 4]

    def test_prompt_logprobs_score_each_token_of_each_input_once(self, client):
        prompts = prompts_of(5, 1, 4)
        for prompt in prompts:
            client.send("session", prompt, greedy(3, prompt_logprobs=0))
        client.run()
        parts = [output.new_prompt_logprobs_tensors for output in client.outputs["session"]]
        scored = prompts[0][1:], *prompts[1:]
        turns = zip(client.turns("session"), scored, filter(None, parts), strict=True)
        for (text, _), tokens, part in turns:
            assert part.logprob_token_ids[:, 0].tolist() == tokens
            logits = logits_of(client.llm.checkpoint.module, text[: -len(tokens)], tokens)
            expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
            assert (part.logprobs[:, 0] - expected).abs().max() < (1e-3 if EXACT else HALF_MARGIN)

    @pytest.mark.parametrize(
        ("field", "first", "later"),
        [
            ("logprobs", None, 2),
            ("logprobs", 2, None),
            ("prompt_logprobs", None, 1),
            ("prompt_logprob_start", 1, 1),
            ("skip_special_tokens", True, False),
            ("extra_args", None, {"kv_transfer_params": {"do_remote_decode": True}}),
        ],
    )
    def test_what_cannot_change_is_refused(self, client, field, first, later):
        scored = {"prompt_logprobs": 0} if field == "prompt_logprob_start" else {}
        for prompt, value in zip(prompts_of(4, 5), (first, later), strict=True):
            client.send("session", prompt, greedy(3, **{field: value}, **scored))
        client.send("plain", [1, 2], resumable=False)
        client.run()
        assert [len(answer) for answer in client.answers["session"]] == [3, 0]
        assert field in client.outputs["session"][-1].error.message
        del client.inputs["session"]
        client.assert_greedy()


def test_a_scheduler_that_is_no_subclass_of_vllms_is_refused(zoo):
    config = EngineArgs(zoo.target().path, scheduler_cls=SchedulerInterface).create_engine_config()
    with pytest.raises(ValueError, match=r"--scheduler-cls.*subclass"):
        config.scheduler_config.get_scheduler_cls()


@slow
def test_through_async_llm_a_grammar_changes_and_later_logprobs_harm_nobody(zoo, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    delta = {"output_kind": RequestOutputKind.DELTA}

    async def answers(llm, *params):
        async def inputs():
            for each in params:
                yield StreamingInput("Go on.", each)

        texts = [""]
        async for output in llm.generate(inputs(), params[0], "session"):
            texts[-1] += output.outputs[0].text
            if output.outputs[0].finish_reason:
                texts.append("")
        return texts[:-1]

    async def main():
        options = dict(dtype=DTYPE, max_model_len=128, kv_cache_memory_bytes=64 << 20)
        arguments = AsyncEngineArgs(zoo.target().path, enforce_eager=True, **options)
        llm = AsyncLLM.from_engine_args(arguments)
        try:
            with pytest.raises(VLLMValidationError, match="cannot change logprobs"):
                await answers(llm, greedy(3, **delta), greedy(3, logprobs=1, **delta))
            assert await answers(llm, matching("yes", **delta), matching("no")) == ["yes", "no"]
        finally:
            llm.shutdown()

    asyncio.run(asyncio.wait_for(main(), 500))
