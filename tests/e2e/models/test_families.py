"""Each family gives transformers' tokens and logprobs, greedy and sampled, one replay a step."""

from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import DeepseekV3Config
from vllm import SamplingParams

from tests.helpers.drafts import (
    assert_best_drafts,
    assert_drafts_are_drawn,
    assert_drafts_match,
    forced_acceptance,
    watch_drafts,
)
from tests.helpers.engine import (
    EXACT,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_of,
    prompts_of,
    run,
)
from tests.helpers.models import heads
from tests.helpers.models.gpt_oss import in_mxfp4
from tests.helpers.models.kimi import as_published_kimi
from tests.helpers.oracle import assert_sampled
from tests.helpers.steps import assert_acceptance_is_due

slow = pytest.mark.slow
K = 3
PROMPTS = prompts_of(2, 11, 140)  # The last takes several chunks, and more than a block.
OPTIONS = dict(batch_sizes=[4], max_num_batched_tokens=64)
EP = dict(tensor_parallel_size=2, enable_expert_parallel=True)
# As Kimi-K2.5's published launch lines have them.
MEDIA_FLAGS = dict(mm_encoder_tp_mode="data", mm_processor_cache_gb=0, trust_remote_code=True)


@pytest.fixture(autouse=True)
def _keep_deepseeks_model_type(monkeypatch):
    """vLLM renames transformers' class when it reads a Kimi-K2 config."""
    monkeypatch.setattr(DeepseekV3Config, "model_type", "deepseek_v3")


def assert_serves(llm, target, drafter):
    results = run(llm, PROMPTS, greedy(28, logprobs=0))
    outputs = [list(result.outputs[0].token_ids) for result in results]
    assert_greedy(target, PROMPTS, outputs)
    if EXACT:  # A lost scale or soft cap would leave the best token as it is.
        for prompt, output, result in zip(PROMPTS, outputs, results, strict=True):
            due = logits_of(target.module, prompt, output).log_softmax(-1)
            got = [
                step[token].logprob
                for step, token in zip(result.outputs[0].logprobs, output, strict=True)
            ]
            torch.testing.assert_close(torch.tensor(got), due.amax(-1), atol=2e-3, rtol=0)
    assert {step.accepted for step in llm.steps} == set(range(K + 1))
    reference = partial(logits_of, drafter.module)
    assert_acceptance_is_due(llm.steps, reference)

    params = SamplingParams(temperature=1.5, top_p=0.9, seed=3, max_tokens=10, ignore_eos=True)
    (history,) = watch_drafts(llm, PROMPTS[1:2], params)
    for text, drafts in history[:-1]:  # An eager last step makes no drafts.
        assert_drafts_are_drawn(text, drafts, reference, params)
    assert_sampled(target, PROMPTS[1], history[-1][0][len(PROMPTS[1]) :], params)


def assert_one_replay_a_step(llm, eager=False):
    for stats in llm.collective_rpc("graph_stats"):
        assert stats["decode_steps"] > 0
        assert stats["replays"] == (0 if eager else stats["decode_steps"])


def cases(names, default):
    """In graph and eager mode. Only the graph mode of `default` is in the default suite."""
    return [
        pytest.param(name, eager, marks=() if name in default and not eager else slow)
        for name in names
        for eager in (False, True)
    ]


DRAFTED = "gemma3", "granite", "glm4", "mixtral", "deepseek_v2", "minimax_m2", "kimi_k25"
DRAFTED += ("gpt_oss",)


@pytest.mark.parametrize(("family", "eager"), cases(DRAFTED, default=["gemma3"]))
def test_with_a_draft_model(zoo, family, eager):
    target, drafter = zoo.target(family), zoo.noisy(family)
    with engine(target, drafted_by(drafter, K), enforce_eager=eager, **OPTIONS) as llm:
        assert_serves(llm, target, drafter)
        assert_one_replay_a_step(llm, eager)


@pytest.mark.parametrize("options", [{}, pytest.param(EP, marks=slow)], ids=["one", "ep"])
def test_hy3_with_its_mtp_module(zoo, options):
    target, mtp = zoo.with_mtp("hy3")
    spec = {"method": "mtp", "num_speculative_tokens": K, **forced_acceptance(K)}
    with engine(target, spec, **OPTIONS, **options) as llm:
        histories = watch_drafts(llm, prompts_of(2, 11, 70), greedy(14))
        assert_one_replay_a_step(llm)
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(1)))
    assert_drafts_match(histories, partial(mtp.drafts, target.module), K)
    if not options:
        with engine(target, {"method": "mtp", "num_speculative_tokens": 1}, **OPTIONS) as llm:
            assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(16)))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_gpt_oss_as_published_with_eagle3(zoo, ranks):
    target = in_mxfp4(zoo)
    head = heads.specforge(zoo, target)
    with engine(
        target, drafted_by(head, K, "eagle3"), **OPTIONS, tensor_parallel_size=ranks
    ) as llm:
        histories = watch_drafts(llm, prompts_of(2, 30), greedy(6))
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(16)))
        assert_one_replay_a_step(llm)
    assert_best_drafts(histories, partial(head.module.drafts, target.module), K)


@pytest.mark.parametrize(
    ("family", "make_head", "options"),
    [
        pytest.param("minimax_m2", heads.specforge, {}, id="minimax", marks=slow),
        pytest.param(
            "minimax_m2", heads.specforge, dict(enforce_eager=True), id="minimax-eager", marks=slow
        ),
        pytest.param("gpt_oss", heads.specforge, EP, id="gpt-oss-ep", marks=slow),
        pytest.param("kimi_k25", heads.specforge, MEDIA_FLAGS, id="kimi"),
        pytest.param("kimi_k2", heads.specforge, {}, id="kimi-k2", marks=slow),
        pytest.param(
            "kimi_k2", heads.specforge, dict(enforce_eager=True), id="kimi-k2-eager", marks=slow
        ),
        pytest.param("kimi_k25", heads.specforge, EP, id="kimi-ep", marks=slow),
        pytest.param("kimi_k25", heads.latent_eagle3, {}, id="kimi-mla", marks=slow),
        pytest.param(
            "minimax_m2",
            partial(heads.specforge, architectures=["Eagle3MiniMaxM2ForCausalLM"]),
            EP,
            id="minimax-ep",
            marks=slow,
        ),
    ],
)
def test_with_eagle3(zoo, family, make_head, options):
    target = zoo.target(family, num_hidden_layers=4)
    head = make_head(zoo, target)
    spec = drafted_by(head, K, "eagle3", **forced_acceptance(K))
    with engine(target, spec, **OPTIONS, **options) as llm:
        histories = watch_drafts(llm, prompts_of(2, 11, 70), greedy(14))
        assert_one_replay_a_step(llm, options.get("enforce_eager"))
        # The first token is the one that no forced draft can replace.
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(1)))
    assert_drafts_match(histories, partial(head.module.drafts, target.module), K)


@slow
@pytest.mark.parametrize(
    ("family", "changes", "edit"),
    [
        ("kimi_k2", {}, as_published_kimi),
        ("kimi_k25", {}, as_published_kimi),
        ("gemma3_vision", dict(tie_word_embeddings=True), None),
        # As DeepSeek-V2-Lite: no low-rank query, and no groups of experts.
        ("deepseek_v2", dict(q_lora_rank=None, topk_method="greedy", n_group=None), None),
    ],
)
def test_other_forms_of_checkpoint(zoo, family, changes, edit):
    target = zoo.save(zoo.target(family, **changes).module)
    if edit:
        edit(Path(target.path))
    with engine(target, **OPTIONS, **MEDIA_FLAGS) as llm:
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(8)))
        assert_one_replay_a_step(llm)
