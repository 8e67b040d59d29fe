"""In float16 one token overflows, and no earlier position may notice."""

import pytest
import torch

from tests.helpers.drafts import watch_drafts
from tests.helpers.engine import (
    BLOCK,
    assert_greedy,
    drafted_by,
    engine,
    greedy,
    logits_of,
    prompts_of,
    run,
)
from tests.helpers.margins import HALF_MARGIN
from tests.helpers.models.targets import make_target

HOT = 0  # the token that overflows
DENSE = {"first_k_dense_replace": 9}
KINDS = {
    "gqa": ("llama", {}),
    "window": ("mistral", {}),
    "mla": ("deepseek", DENSE),
    "sparse": ("deepseek_v32", DENSE | {"index_topk": 512}),
    "delta": ("qwen3_5", None),
}


@torch.no_grad()
def overflowing(zoo, family, changes):
    """Only `HOT` has hidden unit 0, which layer 0's MLP squares and takes past 65,504."""
    if changes is None:
        saved = zoo.with_mtp(family)[0]
        module = type(saved.module).from_pretrained(saved.path, dtype=torch.float32)
    else:
        module = make_target(family, **changes)
    embedding, layer = module.get_input_embeddings().weight, module.get_decoder().layers[0]
    embedding[:, 0], embedding[HOT, 0] = 0, 8
    mixer = layer.linear_attn.out_proj if changes is None else layer.self_attn.o_proj
    mixer.weight[0] = 0
    for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
        projection.weight[0], projection.weight[0, 0] = 0, 100
    module.lm_head.weight[HOT] = 0  # It is never the best token.
    return zoo.save(module)


@torch.no_grad()
def drafts_only_the_hot_token(zoo):
    module = make_target("llama")
    module.model.embed_tokens.weight[:, 0] = 50
    module.lm_head.weight[HOT, 0] = 10
    return zoo.save(module)


def clean_prompt(length, seed):
    return [max(token, HOT + 1) for token in prompts_of(length, seed=seed)[0]]


@pytest.fixture(scope="module", params=KINDS)
def llm(request, zoo):
    target = overflowing(zoo, *KINDS[request.param])
    spec = drafted_by(drafts_only_the_hot_token(zoo), 3)
    with engine(target, spec, batch_sizes=[2], dtype="float16", max_num_seqs=2) as llm:
        yield llm


def test_as_a_rejected_draft_it_leaves_the_text_alone(llm):
    prompt = clean_prompt(9, seed=1)
    (steps,) = watch_drafts(llm, [prompt], greedy(12))
    assert all(drafts == [HOT] * 3 for _, drafts in steps) and len(steps) > 8
    assert_greedy(llm.checkpoint, [prompt], [steps[-1][0][len(prompt) :]], exact=False)


def test_a_request_that_shares_only_the_blocks_before_it_is_right(llm):
    shared = clean_prompt(BLOCK, seed=2)
    run(llm, [[*shared, 5, HOT]], greedy(1))
    prompt = shared + clean_prompt(3, seed=3)
    (result,) = run(llm, [prompt], greedy(6))
    caches = llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
    assert result.num_cached_tokens == BLOCK * caches
    assert_greedy(llm.checkpoint, [prompt], [list(result.outputs[0].token_ids)], exact=False)


@pytest.mark.parametrize("length", [6, 70])
def test_the_logprobs_of_a_prompt_are_right_up_to_it(llm, length):
    prompt = clean_prompt(length, seed=length)
    (result,) = run(llm, [[*prompt, HOT, 5]], greedy(1, prompt_logprobs=0))
    *found, after = [next(iter(each.values())).logprob for each in result.prompt_logprobs[1:]]
    tokens = [*prompt[1:], HOT]
    logprobs = logits_of(llm.checkpoint.module, prompt[:1], tokens).log_softmax(-1)
    assert found == pytest.approx(logprobs[range(length), tokens].tolist(), abs=HALF_MARGIN)
    assert not torch.tensor(after).isfinite(), "the token did not overflow"
