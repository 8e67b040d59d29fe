"""For each of vLLM's reasoning parsers, the budget stops where the parser's thought does."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm.parser
import vllm.reasoning
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager

from tests.helpers.models.targets import make_tokenizer
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.grammar import Grammar
from vllm_npu_spec.sampling.thinking import ThinkingBudget
from vllm_npu_spec.state.rows import Request

DSML = "｜DSML｜"  # noqa: RUF001
OLMO_PIECES = ["Ġ</", "</", "think"]
REQUEST = ChatCompletionRequest(messages=[{"role": "user", "content": ""}])
# They name no markers, or need a checkpoint's own template, so vLLM has no budget for them as is.
NO_BUDGET = {
    *("beam", "hf", "granite", "hunyuan_a13b", "openai_gptoss", "minimax_m2_append_think"),
    *("deepseek_v3", "poolside_v1", "muse", "muse_glimmer", "musespark"),
}


@pytest.fixture(scope="module")
def tags():
    """Every tag in the parsers' source."""
    folders = (Path(package.__file__).parent for package in (vllm.parser, vllm.reasoning))
    source = "".join(file.read_text() for folder in folders for file in folder.glob("*.py"))
    source += "<|message_user|> <|message_system|> <|message_tool|>"  # which Inkling's imports
    return sorted(set(re.findall(r"<[^<>\s{}\\()\"'.]{3,40}>|\[/?[A-Z_]{4,}\]", source)))


def tokenizer_with(tokens):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(tokens)
    return tokenizer


def budget_of(name, tokenizer, monkeypatch):
    """Returns whether a budget of 0 forces its ending after a prompt and an output."""
    for module in ("vllm.config.reasoning", "vllm_npu_spec.sampling.markers"):
        monkeypatch.setattr(f"{module}.cached_tokenizer_from_config", lambda *_, **__: tokenizer)
    reasoning, vocab = ReasoningConfig(reasoning_parser=name), len(tokenizer)
    reasoning.initialize_token_ids(None)
    config = SimpleNamespace(
        reasoning_config=reasoning,
        model_config=SimpleNamespace(get_vocab_size=lambda: vocab),
        structured_outputs_config=SimpleNamespace(reasoning_parser_plugin=None),
    )
    (device := get_device()).open(0)
    budget = ThinkingBudget(device, 1, config, Grammar(device, 1, 1, vocab, 0))
    params, start = SamplingParams(thinking_token_budget=0), reasoning.reasoning_start_token_ids

    def fires(text):
        """The same, whether the text comes as drafts or as a prefill after a preemption."""
        tokens, results = start + tokenizer.encode(text), set()
        for prefill in (start, tokens):
            budget.admit(Request(0, params, np.array(prefill), len(start), 0))
            k = len(tokens) - len(prefill)
            row, position, drafts = (device.upload(np.array([n])) for n in (0, len(tokens), k))
            draws = Draws(row, position, drafts, k, device.upload(np.array([tokens], np.int32)))
            logits = budget.apply(device.zeros((1, vocab), torch.float32), draws)
            results.add(bool(logits.isinf().any()))
        (result,) = results
        return result

    return fires


@pytest.mark.parametrize("name", sorted({*ReasoningParserManager.list_registered()} - NO_BUDGET))
def test_each_tag_ends_the_budget_if_it_ends_the_thought(tags, monkeypatch, name):
    tokenizer = tokenizer_with(tags + OLMO_PIECES * (name == "olmo3"))
    fires = budget_of(name, tokenizer, monkeypatch)
    kind = ReasoningParserManager.get_reasoning_parser(name)
    thinking = {"thinking": True, "enable_thinking": True, "reasoning_effort": "high"}
    parser = kind(tokenizer, chat_template_kwargs=thinking)
    start = parser.reasoning_start_str

    def ends_thought(tag):
        # Cohere's parsers extract nothing without their own library.
        parts = parser.extract_reasoning(f"{start}before{tag}after", REQUEST)
        if parts and parts[0] and "after" not in parts[0]:
            return True
        before, after = (parser.is_reasoning_end(tokenizer.encode(start + x)) for x in ("", tag))
        return after and not before

    candidates = {*tags, parser.reasoning_end_str} - {start}
    endings = {tag for tag in candidates if ends_thought(tag)}
    assert endings == {tag for tag in candidates if not fires(f"before{tag}after")} != set()


@pytest.mark.parametrize(
    ("name", "tokens", "ending"),
    [
        ("deepseek_v4", ["<think>", "</think>", DSML, ".<", ">\n"], f".<{DSML}tool_calls>\n"),
        ("olmo3", [*OLMO_PIECES, ".</", ">\n"], ".</think>\n"),
        ("kimi_k3", ["<|open|>", "<|close|>", "<|sep|>"], "<|open|>response<|sep|>"),
    ],
)
def test_an_ending_of_several_tokens_that_merge_with_their_neighbours(
    monkeypatch, name, tokens, ending
):
    fires = budget_of(name, tokenizer_with(tokens), monkeypatch)
    assert fires(f"a{ending[:-3]}b") and not fires(f"a{ending}b")
