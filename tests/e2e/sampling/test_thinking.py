"""`thinking_token_budget` holds to the token, wherever in a step it runs out."""

import json
import re
from collections import Counter
from functools import partial
from itertools import product

import pytest
import torch
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.helpers.engine import (
    BLOCK,
    DTYPE,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    stats_of,
)
from tests.helpers.models.targets import EOS, EXTRA_TOKEN, make_target, make_tokenizer
from tests.helpers.models.thinker import END, START, thinker
from tests.helpers.oracle import TOKENIZER, assert_sampled
from tests.helpers.server import serve

K = 3
QWEN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_end|>"]
THINK, END_THINK, CALL, END_CALL, END_TURN = range(len(TOKENIZER), len(TOKENIZER) + 5)


def forced_token(start, end, ending, budget, text):
    """The next token of `ending` if the text's last thought is over its budget."""

    def after_last(marker):
        places = range(len(marker), len(text) + 1)
        return max((i for i in places if text[i - len(marker) : i] == marker), default=0)

    opened = after_last(start)
    if budget is None or opened <= after_last(end) or len(text) - opened < budget:
        return None
    return ending[max(n for n in range(len(ending)) if text[len(text) - n :] == ending[:n])]


@pytest.mark.parametrize("preempts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_markers_of_several_tokens_that_the_model_also_writes(zoo, preempts):
    """Among three letters, thoughts open and close all the time, also inside accepted drafts."""
    module, letters = make_target("llama"), TOKENIZER.encode("abc")
    weight = module.lm_head.weight.data  # A drafter knows no ban, so the weights favour them too.
    favoured = 4 * (weight[letters] - weight[letters].roll(1, 0))
    weight.zero_()[letters] = favoured.bfloat16().float()
    target = zoo.save(module)
    start, end = TOKENIZER.encode("ab"), TOKENIZER.encode("cca")
    texts = "b", "ab", "cab" + "c" * 5, "abcca", "ab" + "c" * 70 + "a", "ca", "abc", "ab"
    prompts = [TOKENIZER.encode(text) for text in texts]
    params = [
        SamplingParams(
            temperature=2,
            seed=seed,
            max_tokens=BLOCK + 10 if preempts else 60,
            thinking_token_budget=budget,
            allowed_token_ids=letters,
        )
        for seed, budget in enumerate([0, 1, 2, 3, 4, 5, 2**63, None])
    ]
    options = dict(
        reasoning_config=ReasoningConfig(reasoning_start_str="ab", reasoning_end_str="cca"),
        batch_sizes=[8],
        max_num_batched_tokens=48,
    )
    if preempts:  # All eight start in one block each, and then need a second.
        options |= dict(num_gpu_blocks_override=11)
    with engine(target, drafted_by(target, K), **options) as llm:
        outputs = generate(llm, prompts, params)
        stats, steps = stats_of(llm), llm.steps
        (preemptions,) = (m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert bool(preemptions) == preempts
    assert stats["replays"] == stats["decode_steps"] > 0
    offsets = Counter()
    for prompt, output, each in zip(prompts, outputs, params, strict=True):
        forced = partial(forced_token, start, end, end, each.thinking_token_budget)
        assert_sampled(target, prompt, output, each, forced=forced)
        for step in steps:
            if step.text == (prompt + output)[: len(step.text)]:
                texts = (step.text + step.tokens[:i] for i in range(len(step.tokens)))
                offsets.update(i for i, text in enumerate(texts) if forced(text) is not None)
    assert set(offsets) == set(range(K + 1))


@pytest.mark.slow
def test_a_parser_with_a_closing_phrase(zoo):
    target, phrase = thinker(zoo), TOKENIZER.encode("So.")
    options = dict(
        reasoning_parser="deepseek_r1",
        reasoning_config=ReasoningConfig(reasoning_end_str="So.</think>"),
    )
    prompts = [[*prompt, START] for prompt in prompts_of(3, 4, 5, 6)]
    params = [
        greedy(20, thinking_token_budget=6),
        greedy(20, thinking_token_budget=7, logit_bias={5: 1e30}, bad_words=["So"]),
        SamplingParams(thinking_token_budget=8, seed=1, top_k=3, max_tokens=20),
        SamplingParams(
            thinking_token_budget=9,
            temperature=0,
            min_tokens=14,
            max_tokens=30,
            structured_outputs=StructuredOutputsParams(regex="[xy]{4}"),
        ),
    ]
    with engine(target, drafted_by(target, K), **options) as llm:
        outputs = generate(llm, prompts, params)
    for output, each in zip(outputs, params, strict=True):
        budget = each.thinking_token_budget
        assert output[budget : budget + 4] == [*phrase, END] and output.count(END) == 1
    forced = partial(forced_token, [START], [END], [*phrase, END], 6)
    assert_sampled(target, prompts[0], outputs[0], params[0], forced=forced)
    assert re.fullmatch("[xy]{4}", TOKENIZER.decode(outputs[3][13:], skip_special_tokens=True))


@pytest.mark.slow
def test_an_ending_that_the_model_lacks_is_refused(zoo):
    target = zoo.with_larger_tokenizer(zoo.target())
    config = ReasoningConfig(reasoning_start_str="a", reasoning_end_str=EXTRA_TOKEN)
    with engine(target, reasoning_config=config, enforce_eager=True) as llm:
        with pytest.raises(VLLMValidationError, match=r"outside the model's vocabulary"):
            generate(llm, prompts_of(3), greedy(thinking_token_budget=1))
        assert generate(llm, prompts_of(3), greedy(2, logit_bias={5: 100})) == [[5, 5]]


def qwen_like(zoo, change_weights, *more_tokens):
    """A tiny target with Qwen3's markers. Its template describes tool calls and opens a thought."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([*QWEN_MARKERS, *more_tokens])
    tokenizer.chat_template = (
        "Call tools in <tool_call></tool_call> tags, such as <tool_call>.<|im_end|>"
        "{{ messages[-1].content }}<|im_end|><think>"
    )
    module = make_target("llama", vocab_size=len(tokenizer))
    change_weights(module)
    target = zoo.save(module)
    tokenizer.save_pretrained(target.path)
    return target


def forced_by_qwens_rules(prompt, budget, text):
    opened, calling = None, False
    for position, token in enumerate(text):
        in_prompt = position < len(prompt)
        if token == THINK and not calling:
            opened = position + 1
        elif token in (END_THINK, CALL) or (token == END_TURN and in_prompt):
            opened = None
        if token in (CALL, END_CALL) and not in_prompt:
            calling = token == CALL
    return END_THINK if opened is not None and len(text) - opened >= budget else None


@pytest.mark.parametrize("preempts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_tool_call_ends_the_thought(zoo, preempts):
    """Among six tokens, calls begin in thoughts and hold think markers, also in accepted drafts."""
    tokens = [THINK, CALL, END_CALL, END_TURN, 5, 6]

    def favour_them(module):
        weight = module.lm_head.weight.data
        favoured = weight[tokens] / 4
        # Every state has unit 0, which rules out the other tokens for the drafter too.
        module.model.embed_tokens.weight.data[:, 0] = 16
        weight[:, 0], favoured[:, 0] = -8, 0
        weight[tokens] = favoured

    target = qwen_like(zoo, favour_them)
    cases = [
        (0, [CALL, THINK]),  # A template that describes calls, and then opens a thought
        (0, [THINK, 5, CALL]),  # An answer to be continued, which is in its call
        (0, [THINK, 5, END_TURN]),  # A user who mentions the marker
        (1, [THINK, 5, CALL, 6, END_CALL, END_TURN, THINK]),  # An earlier turn's call
        *((budget, [budget, THINK]) for budget in (2, 2, 3, 4)),
    ]
    prompts = [prompt for _, prompt in cases]
    params = [
        SamplingParams(
            temperature=2,
            seed=seed,
            max_tokens=BLOCK + 10 if preempts else 70,
            thinking_token_budget=budget,
            allowed_token_ids=tokens,
        )
        for seed, (budget, _) in enumerate(cases)
    ]
    options = dict(reasoning_parser="qwen3", batch_sizes=[8])
    if preempts:
        options |= dict(num_gpu_blocks_override=11)
    with engine(target, drafted_by(target, K), **options) as llm:
        outputs = generate(llm, prompts, params)
        stats, steps = stats_of(llm), llm.steps
        (preemptions,) = (m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
    assert bool(preemptions) == preempts
    assert stats["replays"] == stats["decode_steps"] > 0
    spared_at = set()  # offsets in a step where an accepted call ended an open thought
    for prompt, output, each in zip(prompts, outputs, params, strict=True):
        budget = each.thinking_token_budget
        forced = partial(forced_by_qwens_rules, prompt, budget)
        assert_sampled(target, prompt, output, each, forced=forced)
        for step in (s for s in steps if s.text == (prompt + output)[: len(s.text)]):
            for i in range(1, len(step.tokens)):
                text = step.text + step.tokens[:i]
                if text[-1] == CALL and forced_by_qwens_rules(prompt, 0, text[:-1]):
                    spared_at.add(i)
    assert len(spared_at) > 1 and any(END_THINK in output for output in outputs)


@pytest.mark.slow
def test_the_server_returns_a_calls_arguments_whole(zoo, tmp_path):
    """The model goes from two tokens of thought straight into its call."""
    thought = ["I will ", "look it up."]
    call = ["\n<function=weather>\n", "<parameter=city>\n", "Pa", "ris", "\n</parameter>\n"]
    words = [*thought, *call, "</function>\n"]
    ids = list(range(END_TURN + 1, END_TURN + 1 + len(words)))
    script = [THINK, *ids[:2], CALL, *ids[2:], END_CALL, EOS]

    def follow_the_script(module):
        """With its layers silent, each token depends on the one before it alone."""
        for layer in module.model.layers:
            layer.self_attn.o_proj.weight.data.zero_()
            layer.mlp.down_proj.weight.data.zero_()
        module.model.norm.weight.data.fill_(1)
        inputs, head = module.model.embed_tokens.weight.data, module.lm_head.weight.data.zero_()
        units = torch.eye(inputs.shape[1])[: len(script)]
        inputs[[*script[:-1], END_THINK]] = units
        head[script[1:]] = units[:-1]
        head[CALL] += units[-1]

    target = qwen_like(zoo, follow_the_script, *words)
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    arguments = [target.path, "--dtype", DTYPE, "--max-num-seqs", 2]
    arguments += ["--kv-cache-memory-bytes", 64 << 20, "--reasoning-parser", "qwen3"]
    arguments += ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"]
    arguments += ["--speculative-config", json.dumps(drafted_by(target, K))]
    with serve(tmp_path, *arguments) as server:
        for choice, budget in product(("auto", "required"), (1, 3, 4, 6)):
            reply = server.client.chat.completions.create(
                model=target.path,
                messages=[{"role": "user", "content": "Is it warm?"}],
                tools=[{"type": "function", "function": {"name": "weather", "parameters": city}}],
                tool_choice=choice,
                temperature=0,
                max_tokens=40,
                extra_body={"thinking_token_budget": budget},
            )
            message = reply.choices[0].message
            assert message.reasoning == "".join(thought[:budget])
            assert [each.function.arguments for each in message.tool_calls] == ['{"city": "Paris"}']
        assert sum(server.metric("vllm:spec_decode_num_accepted_tokens_total")) > 0
