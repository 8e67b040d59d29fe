"""`thinking_token_budget` holds to the token, wherever in a step it runs out."""

import re
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.e2e.engine import BLOCK, drafted_by, engine, generate, greedy, prompts_of, stats_of
from tests.e2e.oracle import TOKENIZER, assert_sampled
from tests.models.targets import EOS, EXTRA_TOKEN, make_target

START, END = EOS + 1, EOS + 2
K = 3


def thinker(zoo):
    """A tiny target whose last two tokens are think markers. Its template opens a thought."""
    module = make_target("llama", max_position_embeddings=2048)
    module.lm_head.weight.data[EOS:] = 0  # It does not stop or close a thought of its own accord.
    target = zoo.save(module)
    folder = Path(target.path)
    for file in folder.glob("tokenizer*.json"):
        text = file.read_text(encoding="utf-8").replace('"special": true', '"special": false')
        text = text.replace("<user>", "<think>").replace("<model>", "</think>")
        file.write_text(text, encoding="utf-8")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}<think>")
    return target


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
