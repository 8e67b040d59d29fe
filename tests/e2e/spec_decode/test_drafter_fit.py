"""A drafter with a shorter context or fewer ranks than its target costs the server nothing."""

import re
from functools import partial
from typing import get_args

import pytest
from transformers import GPT2Config, GPT2LMHeadModel
from vllm.config import replace
from vllm.config.speculative import SpeculativeMethod

from tests.helpers.configs import configure, edited
from tests.helpers.drafts import assert_best_drafts, forced_acceptance, watch_drafts
from tests.helpers.engine import (
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_of,
    prompts_of,
)
from tests.helpers.models import block_heads, heads
from tests.helpers.models.targets import EOS, MAX_POSITIONS, VOCAB, randomise
from tests.helpers.steps import assert_acceptance_is_due
from vllm_npu_spec.spec_decode.fitting import on_drafter_ranks
from vllm_npu_spec.spec_decode.registry import PROPOSERS

LIMIT = 40
TP = {"tensor_parallel_size": 2}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": LIMIT // 2}
# As in SmolLM2-135M, neither number divides over two ranks.
ODD = dict(num_attention_heads=9, num_key_value_heads=3, hidden_size=288)
DRAFTERS = {
    "eagle": heads.original_eagle,
    "eagle3": heads.specforge,
    "dflash": block_heads.z_lab,
    "dspark": block_heads.deepspec,
    "draft_model": lambda zoo, target: target,
}


def short_drafter(zoo, kind):
    """The target, and the speculative config."""
    target = zoo.target(num_hidden_layers=4)
    if kind == "mtp":
        spec = {"method": "mtp", "num_speculative_tokens": 3, "max_model_len": LIMIT}
        return zoo.with_mtp("deepseek")[0], spec
    if kind == "yarn head":
        return target, drafted_by(heads.specforge(zoo, target, rope_scaling=YARN), 3, "eagle3")
    if kind == "head's setting":
        return target, drafted_by(heads.specforge(zoo, target), 3, "eagle3", max_model_len=LIMIT)
    if kind == "model's setting":
        return target, drafted_by(target, 3, max_model_len=LIMIT)
    short = edited(zoo, target, max_position_embeddings=LIMIT)
    return target, drafted_by(target, 3, model=short)


@pytest.mark.parametrize("asked", [None, -1, 200])
@pytest.mark.parametrize(
    "kind", ["model's config", "model's setting", "head's setting", "yarn head", "mtp"]
)
def test_the_server_keeps_its_context(zoo, kind, asked):
    target, spec = short_drafter(zoo, kind)
    config = configure(target, speculative_config=spec, max_model_len=asked)
    assert config.model_config.max_model_len == (200 if asked == 200 else MAX_POSITIONS)


@pytest.mark.parametrize(
    "kind",
    ["model's config", *(pytest.param(k, marks=pytest.mark.slow) for k in ("yarn head", "mtp"))],
)
def test_text_past_the_drafters_limit_is_the_targets(zoo, kind, plugin_log):
    target, spec = short_drafter(zoo, kind)
    prompts = prompts_of(LIMIT - 20, 300)
    with engine(target, spec, batch_sizes=[2]) as llm:
        outputs = generate(llm, prompts, greedy(40))
    assert [len(output) for output in outputs] == [40, 20]  # The second ends at the target's limit.
    assert_greedy(target, prompts, outputs)
    if kind != "mtp":  # for which vLLM cuts nothing
        assert f"stays 320 after all. Past the drafter's {LIMIT} tokens" in plugin_log.text
    if kind == "model's config":
        within = [step for step in llm.steps if len(step.text) + 3 <= LIMIT]
        assert sum(step.accepted for step in within) >= 9
        assert_acceptance_is_due(within, partial(logits_of, target.module))


@pytest.mark.slow
def test_a_draft_model_with_fewer_learned_positions(zoo):
    sizes = dict(vocab_size=VOCAB, n_embd=128, n_head=2, n_layer=1, eos_token_id=EOS)
    target, short = (
        zoo.save(randomise(GPT2LMHeadModel(GPT2Config(**sizes, n_positions=length)), seed=0))
        for length in (320, LIMIT)
    )
    prompts = prompts_of(LIMIT - 10, 2 * LIMIT)
    with engine(target, drafted_by(short, 3), batch_sizes=[2]) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(20)))
    within = [step for step in llm.steps if len(step.text) + 3 <= LIMIT]
    assert within and max(len(step.text) for step in llm.steps) > 2 * LIMIT
    assert_acceptance_is_due(within, partial(logits_of, short.module))


@pytest.mark.parametrize("method", get_args(SpeculativeMethod))
def test_every_method_of_vllm_is_served_or_refused_by_name(zoo, method):
    target, spec = zoo.target(num_hidden_layers=4), {"method": method, "num_speculative_tokens": 2}
    if method.endswith("mtp"):  # vLLM reads each family's name as "mtp".
        target, method = zoo.with_mtp("deepseek")[0], "mtp"
    elif method in DRAFTERS:
        spec["model"] = DRAFTERS[method](zoo, target).path
    if method == "extract_hidden_states":
        with pytest.raises(ValueError, match="need each other"):
            configure(target, speculative_config=spec)
    elif method in PROPOSERS:
        assert configure(target, speculative_config=spec).speculative_config.method == method
    else:
        with pytest.raises(ValueError, match=f"(?i)no (speculative method ')?{method}"):
            configure(target, speculative_config=spec)


@pytest.mark.parametrize("make", [heads.speculators, *list(DRAFTERS.values())[1:4]])
def test_a_head_without_a_method_is_served_or_told_its_own(zoo, make):
    target = zoo.target(num_hidden_layers=4)
    spec = {"model": make(zoo, target).path, "num_speculative_tokens": 2}
    try:
        assert configure(target, speculative_config=spec).speculative_config.method != "draft_model"
    except ValueError as error:
        spec["method"] = re.search(r'Set "method": "(\w+)"', str(error))[1]
        configure(target, speculative_config=spec)


@pytest.mark.parametrize("families", [("mistral", "llama"), ("llama", "mistral")])
def test_a_draft_model_has_its_own_window(zoo, families):
    target, drafter = map(zoo.target, families)
    with engine(target, drafted_by(drafter, 2), batch_sizes=[1]) as llm:
        generate(llm, prompts_of(30), greedy(24))
    assert 0 < sum(step.accepted for step in llm.steps) < 2 * len(llm.steps)
    assert_acceptance_is_due(llm.steps, partial(logits_of, drafter.module))


def test_a_bfloat16_block_head_drafts_for_a_float16_target(zoo):
    target = zoo.target(num_hidden_layers=3)
    head = block_heads.z_lab(zoo, target)
    spec = drafted_by(head, 3, "dflash", model=edited(zoo, head, dtype="bfloat16"))
    with engine(target, spec, batch_sizes=[1], dtype="float16") as llm:
        histories = watch_drafts(llm, prompts_of(9), greedy(6))
    assert_best_drafts(histories, partial(head.module.drafts, target.module), 3, exact=False)


def test_a_drafter_that_divides_is_sharded_whatever_was_asked(zoo, plugin_log):
    target = zoo.target(num_key_value_heads=1)
    alone = dict(draft_tensor_parallel_size=1, draft_decode_context_parallel_size=1)
    spec = drafted_by(heads.original_eagle(zoo, target), 2, "eagle", **alone)
    config = configure(target, speculative_config=spec, decode_context_parallel_size=2, **TP)
    assert config.speculative_config.draft_parallel_config.tensor_parallel_size == 2
    assert config.speculative_config.draft_decode_context_parallel_size == 2
    assert "sharded like the target, over 2 ranks" in plugin_log.text


def test_what_cannot_be_replicated_is_refused(zoo):
    target = zoo.target(num_key_value_heads=1)
    spec = drafted_by(zoo.target(**ODD), 2, draft_tensor_parallel_size=1)
    with pytest.raises(ValueError, match=r"does not divide over 2 ranks.*--decode-context"):
        configure(target, speculative_config=spec, decode_context_parallel_size=2, **TP)
    with pytest.raises(ValueError, match=r"does not divide over 2 ranks.*with experts"):
        spec |= {"model": zoo.target("qwen3_moe", **ODD).path}
        configure(target, speculative_config=spec, **TP)


@pytest.mark.parametrize(
    "options", [{}, {"enable_expert_parallel": True}, {"data_parallel_size": 2}, {"nnodes": 2}]
)
def test_vllm_takes_a_replicated_models_config(zoo, options):
    """It checks the drafter's config again, in the worker."""
    spec = drafted_by(zoo.target(**ODD), 2, draft_tensor_parallel_size=1)
    config = configure(zoo.target("qwen3_moe"), speculative_config=spec, **TP, **options)
    draft = config.speculative_config.draft_model_config
    own = replace(on_drafter_ranks(config), model_config=draft, quant_config=None)
    sizes = [each.parallel_config.tensor_parallel_size for each in (own, config)]
    assert sizes == [1, 2] and config.parallel_config.is_moe_model


def draft_heads(worker):
    layers = worker.runner.step.proposer.model.model.layers
    return layers[0].self_attn.num_heads


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded head", "replicated head", "replicated model"])
def test_drafts_with_a_draft_tensor_parallel_size_of_1(zoo, kind, monkeypatch):
    target = zoo.target("qwen3_moe" if kind == "replicated model" else "llama")
    if kind == "replicated model":
        drafter, method, num_heads = zoo.target(**ODD), "draft_model", 9

        def reference(text, k, choose=lambda logits: logits.argmax()):
            for _ in range(k):
                text = [*text, int(choose(logits_of(drafter.module, text, [0])[0]))]
            return text[-k:]
    else:  # Without a bias, the head uses the target's embedding as well as its output layer.
        if kind == "replicated head":
            monkeypatch.setitem(heads.SHAPE, "num_attention_heads", 1)
            monkeypatch.setitem(heads.SHAPE, "head_dim", 64)
        drafter, method, num_heads = heads.original_eagle(zoo, target, bias=False), "eagle", 1
        reference = partial(drafter.module.drafts, target.module)
    spec = drafted_by(drafter, 3, method, draft_tensor_parallel_size=1, **forced_acceptance(3))
    experts = {"enable_expert_parallel": kind == "replicated model"}
    with engine(target, spec, batch_sizes=[2], **TP, **experts) as llm:
        histories = watch_drafts(llm, prompts_of(5, 30), greedy(16))
        assert llm.collective_rpc(draft_heads) == [num_heads] * 2
        for stats in llm.collective_rpc("graph_stats"):
            assert stats["replays"] == stats["decode_steps"] > 0
    assert_best_drafts(histories, reference, 3)
