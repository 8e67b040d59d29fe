"""A drafter with a name that vLLM lacks needs only its line in the registry."""

import pytest
import torch

from tests.helpers.drafts import watch_drafts
from tests.helpers.engine import assert_greedy, counters, engine, generate, greedy, prompts_of
from vllm_npu_spec.ops import flat
from vllm_npu_spec.spec_decode import ngram, registry
from vllm_npu_spec.spec_decode.draft_model import DraftModelProposer
from vllm_npu_spec.spec_decode.proposer import Drafts, Proposer

K = 2


class Repeat(Proposer):
    has_model = False

    def __init__(self, config, target, rows):
        self.rows = rows

    def propose(self, batch, verified, drafting, graph_params):
        last = verified.computed
        token = flat.read(self.rows.tokens, batch.idx_mapping, last)
        return Drafts(torch.stack([token] * K, 1), torch.full_like(last, K))


@pytest.mark.parametrize(("method", "kind"), [("repeat", Repeat), ("twin", DraftModelProposer)])
def test_it_drafts(zoo, monkeypatch, method, kind):
    monkeypatch.setattr(ngram, "New", kind, raising=False)
    monkeypatch.setitem(registry.PROPOSERS, method, "ngram:New")
    registry.register_new_methods()
    target, prompts = zoo.target(), prompts_of(5)
    spec = {"method": method, "num_speculative_tokens": K}
    with engine(target, spec | ({"model": target.path} if kind.has_model else {}), [1]) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(13)))
        if kind.has_model:
            assert sum(counters(llm)[1]) >= 6
        else:
            (history,) = watch_drafts(llm, prompts, greedy(8))
            assert {list(drafts) == [text[-1]] * K for text, drafts in history[:-1]} == {True}
