"""An operator can see whether steps replay, and what to do if they do not."""

import re

import pytest

from tests.helpers.engine import DEVICE, DTYPE, engine, generate, greedy, prompts_of, stats_of
from tests.helpers.models.thinker import END, thinker
from tests.helpers.server import serve
from vllm_npu_spec.adapter.server.metrics import StepLogger

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def listen(llm):
    """`LLM` loads no stat-logger plugin by itself."""
    steps = StepLogger(llm.llm_engine.vllm_config, [0])
    steps.log_engine_initialized()
    llm.llm_engine.logger_manager.stat_loggers.append(steps)
    return steps


def kinds_of(llm):
    metrics = (each for each in llm.get_metrics() if each.name == "vllm:npu_spec_steps")
    return {each.labels["kind"]: each.value for each in metrics if each.value}


def test_each_kind_is_counted_and_the_advice_for_size_works(zoo, plugin_log):
    target, crowd = zoo.target(), prompts_of(1, 1, 1)
    with engine(target, NGRAM, batch_sizes=[2], async_scheduling=False) as llm:
        steps = listen(llm)
        generate(llm, prompts_of(50), greedy(1))
        assert kinds_of(llm) == {"eager_prefill": 1}
        generate(llm, prompts_of(4), greedy(2))  # Its prefill rides in a graph.
        assert kinds_of(llm) == {"eager_prefill": 1, "replayed": 2}
        assert "largest graph" not in plugin_log.text
        generate(llm, crowd, greedy(2))
        assert kinds_of(llm) == {"eager_prefill": 1, "replayed": 2, "eager_size": 2}
    steps.log()
    assert "Steps: 2 replayed, 1 eager for a prefill, 2 eager for size\n" in plugin_log.text
    (warning,) = {each for each in plugin_log.records if "largest graph" in each.message}
    (size,) = re.findall(r"--max-cudagraph-capture-size to (\d+)", warning.message)

    with engine(target, NGRAM, compilation_config={}, max_cudagraph_capture_size=int(size)) as llm:
        generate(llm, prompts_of(*[1] * 8), greedy(4))
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"] > 0


def test_graphs_that_are_off_are_no_matter_of_size(zoo, plugin_log):
    with engine(zoo.target(), enforce_eager=True) as llm:
        listen(llm)
        generate(llm, prompts_of(5), greedy(3))
        assert kinds_of(llm) == {"eager_no_graphs": 3}
    assert "largest graph" not in plugin_log.text


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "npu-sim", reason="the device plays no part, and the rig is slow")
def test_two_api_servers_count_each_step_once_and_serve_thinking(zoo, tmp_path):
    model = thinker(zoo).path
    flags = ["--api-server-count", 2, "--reasoning-parser", "deepseek_r1", "--dtype", DTYPE]
    with serve(tmp_path, model, *flags, "--max-num-seqs", 4) as server:

        def think(budget):
            extra = {"thinking_token_budget": budget, "return_token_ids": True}
            reply = server.client.completions.create(
                model=model, prompt="<think>", max_tokens=10, temperature=0, extra_body=extra
            )
            return reply.choices[0].token_ids.index(END)

        # Each request has a connection of its own, and either server may take it.
        assert [think(budget) for budget in range(8)] == list(range(8))
        assert server.steps() == {"replayed": 80}

        thought, answer = server.post(
            "/v1/messages",
            model=model,
            messages=[{"role": "user", "content": "Why?"}],
            thinking={"type": "enabled", "budget_tokens": 1024},
            max_tokens=1030,
            temperature=0,
        )["content"]
        assert thought["type"] == "thinking" and 0 < len(answer["text"]) <= 5  # A token is a byte.
