"""Sparse attention on an int8 cache, against transformers with the same rounding."""

import copy
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from vllm import EngineArgs

from tests.helpers.drafts import watch_drafts
from tests.helpers.engine import BLOCK, EXACT, engine, greedy, prompts_of, run, stats_of, worker_of
from tests.helpers.models import quantized
from vllm_npu_spec.decisions import Decisions, Int8Cache

slow = partial(pytest.param, marks=pytest.mark.slow)
MTP = {"method": "mtp", "num_speculative_tokens": 3}
SIGNS = [[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]  # Hadamard's
LATENTS, INDEX = {"enable_sparse_sfa_c8": True}, {"enable_sparse_li_c8": True}


def to_int8(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round(), scale


def round_latent(norm, inputs, latent):
    return torch.mul(*to_int8(latent.unflatten(-1, (-1, 128)))).flatten(-2)


def select_in_int8(self, hidden_states, q_resid, position_embeddings, attention_mask, **unused):
    """GLM-5's indexer. Its rotary pairs stay side by side, as a checkpoint has them."""
    cos, sin = (part[0, :, None, :32] for part in position_embeddings)
    mixing = torch.tensor(SIGNS) / 128**0.5

    def rounded(x):
        turned = torch.view_as_complex(x[..., :64].unflatten(-1, (32, 2)).contiguous())
        turned = torch.view_as_real(turned * torch.complex(cos, sin)).flatten(-2)
        return to_int8(torch.cat([turned, x[..., 64:]], -1) @ mixing)

    query, steps = rounded(self.wq_b(q_resid)[0].unflatten(-1, (-1, 128)))
    key, scales = rounded(self.k_norm(self.wk(hidden_states))[0, :, None])
    weights = self.weights_proj(hidden_states)[0] * steps[..., 0]
    weights = (weights / weights.abs().amax(-1, keepdim=True)).half().float()
    scores = ((query @ (key * scales.half())[:, 0].T).relu() * weights[..., None]).sum(1)
    select = sys.modules[type(self).__module__].select_indexer_tokens
    return select(scores[None], attention_mask, self.index_topk)


@contextmanager
def rounding(modules, flags):
    layers = [x for module in modules for x in module.modules() if hasattr(x, "kv_a_layernorm")]
    norms = [layer.kv_a_layernorm for layer in layers if LATENTS.items() <= flags.items()]
    hooks, indexer = [x.register_forward_hook(round_latent) for x in norms], type(layers[0].indexer)
    forward = select_in_int8 if INDEX.items() <= flags.items() else indexer.forward
    with patch.object(indexer, "forward", forward):
        yield
    for hook in hooks:
        hook.remove()


@pytest.mark.skipif(not EXACT, reason="half precision rounds by as much")
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (LATENTS | INDEX, {}),
        slow(LATENTS, {"enforce_eager": True}),
        slow(INDEX, {}),
        slow(LATENTS | INDEX, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["both", "latents", "index", "two-ranks"],
)
def test_logprobs_and_drafts_follow_a_reference_that_rounds_alike(zoo, flags, options):
    """A value on the edge of two integers may round either way, so most must agree, and not all."""
    (target, mtp), prompts = zoo.with_mtp("glm5"), prompts_of(11, 40, BLOCK + 41)
    settings = flags | {"npu_spec": {"lookup": False}}
    sizes = {"batch_sizes": [4], "max_num_batched_tokens": 64, "max_num_seqs": 4}
    with engine(target, MTP, additional_config=settings, **sizes, **options) as llm:
        results = run(llm, prompts, greedy(12, logprobs=0))
        (states,) = watch_drafts(llm, prompts[1:2], greedy(12))
        stats = stats_of(llm)
    assert "enforce_eager" in options or stats["replays"] == stats["decode_steps"] > 0

    @torch.no_grad()
    def errors():
        for prompt, result in zip(prompts, results, strict=True):
            ids, rows = list(result.outputs[0].token_ids), result.outputs[0].logprobs
            logits = target.module(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 :]
            for token, row, want in zip(ids, rows, logits.log_softmax(-1), strict=False):
                yield abs(row[token].logprob - want[token].item())

    unrounded = torch.tensor(list(errors()))
    with rounding([target.module, mtp], flags):
        alike = torch.tensor(list(errors()))
        agreed = [drafts == mtp.drafts(target.module, text, 3) for text, drafts in states]
    assert alike.median() < 1e-3 and 5 * alike.mean() < unrounded.mean()
    assert sum(agreed) >= 0.8 * len(agreed) > 4


def test_a_token_takes_786_bytes_in_place_of_1408(zoo):
    target, sizes = zoo.target("glm5", indexer_types=None), []
    for is_on in (None, True):
        options = {"additional_config": {"npu_spec": {"int8_cache": is_on}}, "dtype": "bfloat16"}
        with engine(target, enforce_eager=True, **options) as llm:
            cache = worker_of(llm).cache
            sizes.append(cache.nbytes(1) / BLOCK / len(cache.layers))
            run(llm, prompts_of(40), greedy(2))
    assert sizes == [1408, 786]


def test_who_asks_for_it(zoo):
    def chosen(checkpoint, settings):
        args = EngineArgs(checkpoint.path, additional_config=copy.deepcopy(settings))
        return Decisions.of(args.create_engine_config()).int8_cache

    entries = {"kv_cache_type": "C8", "indexer_quant_type": "INT8_DYNAMIC"}
    entries["model.layers.1.self_attn.indexer.quant_type"] = "INT8_DYNAMIC"
    source = quantized.Source(zoo, zoo.target("glm5"))
    c8, some = quantized.modelslim(source, lambda name: "W8A8_DYNAMIC", **entries), frozenset([1])
    assert chosen(zoo.target("glm5"), {}) == chosen(zoo.target(), LATENTS) == Int8Cache()
    assert chosen(c8, {}) == Int8Cache(True, True, some)
    assert chosen(c8, {"enable_sparse_sfa_c8": False}) == Int8Cache(False, True, some)
    assert chosen(c8, LATENTS | {"npu_spec": {"int8_cache": False}})[:2] == (False, False)
    with pytest.raises(ValueError, match="int8_cache needs sparse attention"):
        chosen(zoo.target(), {"npu_spec": {"int8_cache": True}})
