"""Every sampling option holds at all positions of a step, in one batch and one replay."""

import json
import re
from collections import Counter

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from tests.helpers.engine import (
    DEVICE,
    EXACT,
    assert_greedy,
    counters,
    drafted_by,
    engine,
    generate,
    greedy,
    logits_of,
    prompts_of,
    run,
    stats_of,
    worker_of,
)
from tests.helpers.models.targets import EOS
from tests.helpers.oracle import TOKENIZER, assert_sampled, processed_logits
from vllm_npu_spec.sampling import sampler, variant
from vllm_npu_spec.sampling.variant import Variant

LETTERS = TOKENIZER.encode("abc")
CLOSE = {"atol": 2e-3 if EXACT else 0.4, "rtol": 0}
OPTIONS = [
    dict(temperature=0),
    dict(temperature=1.0, seed=1),
    dict(temperature=1.3, seed=-(2**63)),
    dict(temperature=0, repetition_penalty=1.7),
    dict(temperature=0, frequency_penalty=0.6, presence_penalty=-1.5),
    dict(temperature=0, frequency_penalty=-0.4, logit_bias={7: 4.0, 9: -100.0}),
    dict(temperature=1.0, seed=2, allowed_token_ids=LETTERS, bad_words=["ab", "cca", "aaa"]),
    dict(temperature=0, logit_bias={EOS: 50.0, 5: 60.0}, min_tokens=6, stop_token_ids=[5]),
    dict(temperature=0.7, seed=3, top_k=4),
    dict(temperature=1.5, seed=4, top_p=0.6),
    dict(temperature=1.5, seed=2**40, min_p=0.2, presence_penalty=1.0),
]
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "side": {"enum": ["left", "right"]}},
    "required": ["on", "side"],
    "additionalProperties": False,
}


def mixed_requests():
    params = [SamplingParams(max_tokens=20, **each) for each in OPTIONS]
    return prompts_of(*range(3, 3 + len(params))), params


def sampling_engine(zoo, spec, **options):
    return engine(zoo.target(), spec, batch_sizes=[3, 16], max_num_seqs=16, **options)


@pytest.fixture(scope="class")
def llm(zoo):
    with sampling_engine(zoo, drafted_by(zoo.noisy(), 3)) as llm:
        yield llm


class TestWithANoisyDraft:
    def test_mixed_options(self, zoo, llm):
        prompts, params = mixed_requests()
        outputs = generate(llm, prompts, params)
        for request in zip(prompts, outputs, params, strict=True):
            assert_sampled(zoo.target(), *request)
        assert len(outputs[7]) == 7 and outputs[7][-1] == 5
        assert not re.search("ab|cca|aaa", TOKENIZER.decode(outputs[6]))
        assert min(counters(llm)[1]) > 0
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]

    def test_a_row_forgets_its_last_request(self, zoo, llm):
        prompts, params = mixed_requests()
        generate(llm, prompts, params)
        assert_greedy(zoo.target(), prompts, generate(llm, prompts, greedy(8, logprobs=0)))

    def test_n_seeded_samples(self, zoo, llm):
        (prompt,), params = prompts_of(5), SamplingParams(n=3, seed=10, max_tokens=8)
        for sample in run(llm, [prompt], params)[0].outputs:
            assert_sampled(zoo.target(), prompt, list(sample.token_ids), params, 10 + sample.index)

    def test_unseeded_samples_differ(self, llm):
        outputs = generate(llm, prompts_of(5) * 4, SamplingParams(temperature=2, max_tokens=8))
        assert len(set(map(tuple, outputs))) == 4

    def test_named_logprobs(self, zoo, llm):
        (prompt,) = prompts_of(6)
        named, best = greedy(6, logprob_token_ids=[0, 77, 200]), greedy(6, logprobs=20)
        sample = run(llm, [prompt] * 2, [named, best])[0].outputs[0]
        expected = logits_of(zoo.target().module, prompt, list(sample.token_ids)).log_softmax(-1)
        for token, entries, row in zip(sample.token_ids, sample.logprobs, expected, strict=True):
            assert set(entries) == {token, 0, 77, 200}
            assert_entries(entries, row)

    def test_beam_search(self, zoo, llm):
        (prompt,), module = prompts_of(6), zoo.target().module
        beams = [(0.0, [])]
        for _ in range(4):
            rows = [logits_of(module, prompt, [*text, 0])[-1].log_softmax(-1) for _, text in beams]
            longer = [
                (total + float(row[token]), [*text, token])
                for (total, text), row in zip(beams, rows, strict=True)
                for token in range(len(row))
            ]
            beams = sorted(longer, reverse=True)[:3]
        params = BeamSearchParams(beam_width=3, max_tokens=4, ignore_eos=True)
        best = llm.beam_search([{"prompt_token_ids": prompt}], params)[0].sequences[0]
        assert best.cum_logprob == pytest.approx(beams[0][0], abs=4 * CLOSE["atol"])
        found = best.tokens[len(prompt) :]
        scores = logits_of(module, prompt, found).log_softmax(-1)[range(4), found]
        assert float(scores.sum()) == pytest.approx(beams[0][0], abs=2 * CLOSE["atol"])

    def test_a_refused_request_harms_no_other(self, zoo, llm):
        prompts = prompts_of(4)
        with pytest.raises(VLLMValidationError, match="extra_args"):
            generate(llm, prompts, greedy(extra_args={"anything": 1}))
        assert_greedy(zoo.target(), prompts, generate(llm, prompts))


@pytest.mark.parametrize("drafter", ["none-eager", "self-7", "ngram-2"])
def test_a_seed_gives_one_text_whatever_the_drafter(zoo, drafter):
    """The oracle knows of no drafter, batch or graph."""
    spec = {
        "self-7": drafted_by(zoo.target(), 7),
        "ngram-2": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1},
    }.get(drafter)
    prompts, params = mixed_requests()
    with sampling_engine(zoo, spec, enforce_eager=spec is None) as llm:
        together, alone = generate(llm, prompts, params), generate(llm, prompts[1:2], params[1:2])
    for request in zip(prompts, together, params, strict=True):
        assert_sampled(zoo.target(), *request)
    assert_sampled(zoo.target(), prompts[1], alone[0], params[1])


def assert_entries(entries, row):
    actual = torch.tensor([entry.logprob for entry in entries.values()])
    torch.testing.assert_close(
        actual.clamp(min=-9999), row[list(entries)].clamp(min=-9999), **CLOSE
    )


def test_each_variant_of_the_sampler_gives_the_same_text(zoo, monkeypatch):
    """With every variant captured, as for a real vocabulary, and the draws taken in parts."""
    monkeypatch.setattr(variant, "MANY_LOGITS", 0)
    monkeypatch.setattr(sampler, "DRAWS_AT_A_TIME", 5)
    grammar = dict(structured_outputs=StructuredOutputsParams(regex="[a-c]{12}"))
    neighbours = [
        (dict(), Variant.RANDOM),
        (dict(top_k=9, top_p=0.9), Variant.SHORTLIST),
        (dict(min_p=0.1), Variant.SHORTLIST),
        (dict(top_k=65), Variant.SORT),
        (dict(top_p=0.9), Variant.SORT),
        (dict(logprobs=2), Variant.SHORTLIST | Variant.LOGPROBS),
        (dict(logprobs=2, top_p=0.9), Variant.SORT | Variant.LOGPROBS),
        (dict(presence_penalty=1.0), Variant.FULL),
        (grammar, Variant.FULL),
    ]
    target, prompts = zoo.target(), prompts_of(1, 1)
    with engine(target, drafted_by(zoo.noisy(), 3), batch_sizes=[2]) as llm:
        graphs, used = worker_of(llm).runner.launcher.graphs, set()
        replay = graphs.replay
        graphs.replay = lambda key: used.add(key.variant) or replay(key)
        for options, expected in neighbours:
            used.clear()
            params = [
                SamplingParams(seed=3, max_tokens=8, ignore_eos=True, **x) for x in ({}, options)
            ]
            plain, other = generate(llm, prompts, params)
            assert_sampled(target, prompts[0], plain, params[0])
            if options is grammar:
                params[1] = SamplingParams(seed=3, allowed_token_ids=LETTERS)
            assert_sampled(target, prompts[1], other, params[1])
            assert max(used) == (expected if "npu" in DEVICE else expected | Variant.SORT)


@pytest.mark.parametrize("kind", ["logprobs", "logits"])
@pytest.mark.parametrize("stage", ["raw", "processed"])
def test_logprobs(zoo, stage, kind):
    target, prompts = zoo.target(), prompts_of(1, 2, 45)
    params = SamplingParams(
        temperature=1.2, seed=5, presence_penalty=1.0, max_tokens=12, logprobs=3, prompt_logprobs=2
    )
    options = dict(logprobs_mode=f"{stage}_{kind}", max_num_batched_tokens=20)
    with engine(target, drafted_by(zoo.noisy(), 3), batch_sizes=[4], **options) as llm:
        *results, plain = run(llm, [*prompts, [1, 2]], [params] * 3 + [greedy(12)])
    assert plain.outputs[0].logprobs is None and plain.prompt_logprobs is None

    def check(tokens, reported, logits, best):
        values = logits if kind == "logits" else logits.log_softmax(-1)
        for token, entries, row in zip(tokens, reported, values, strict=True):
            assert_entries(entries, row)
            top, margin = row.topk(best).values, CLOSE["atol"]
            listed = row[list(entries)].topk(best).values
            assert token in entries and len(entries) <= best + 1
            torch.testing.assert_close(listed, top, **CLOSE)
            fewest, most = ((row >= row[token] + x).sum() for x in (margin, -margin))
            assert max(fewest, 1) <= entries[token].rank <= most

    for prompt, result in zip(prompts, results, strict=True):
        output = list(result.outputs[0].token_ids)
        logits = logits_of(target.module, prompt, output)
        if stage == "processed":
            logits = processed_logits(target, prompt, output, params)
        check(output, result.outputs[0].logprobs, logits, 3)
        first, *rest = result.prompt_logprobs
        assert first is None
        check(prompt[1:], rest, logits_of(target.module, prompt[:1], prompt[1:]), 2)


@pytest.mark.parametrize("overlap", [False, True])
def test_structured_output(zoo, overlap):
    """The drafter knows nothing of the grammars, so most of its drafts break them."""
    target, pattern = zoo.target(), "[a-z0-9 ]{30}"
    allowed = TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz0123456789 ")
    grammars = [dict(json=SCHEMA), dict(choice=["yes", "maybe not"]), dict(regex=pattern)]
    grammars += [dict(regex="[!-~]{40}")]  # Loose enough that some drafts keep to it.
    params = [
        SamplingParams(
            temperature=i < 2,
            seed=i,
            max_tokens=60,
            structured_outputs=StructuredOutputsParams(**g),
        )
        for i, g in enumerate(grammars)
    ]
    prompts, others = mixed_requests()
    others[1].logprobs = others[1].prompt_logprobs = 1
    options = dict(
        async_scheduling=overlap,
        structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
    )
    with sampling_engine(zoo, drafted_by(target, 3), **options) as llm:
        generate(llm, prompts[3:4], params[3:])
        assert counters(llm)[1][0] > 0
        outputs = generate(llm, prompts[:4] + prompts, params + others)
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"]

    texts = [TOKENIZER.decode(output, skip_special_tokens=True) for output in outputs[:4]]
    value = json.loads(texts[0])
    assert isinstance(value["on"], bool) and value["side"] in ("left", "right")
    assert texts[1] in ("yes", "maybe not")
    assert re.fullmatch(pattern, texts[2]) and re.fullmatch("[!-~]{40}", texts[3])
    assert_sampled(target, prompts[2], outputs[2][:30], greedy(allowed_token_ids=allowed))
    for request in zip(prompts, outputs[4:], others, strict=True):
        assert_sampled(target, *request)


@pytest.mark.parametrize("biased", [False, True])
def test_samples_follow_the_targets_distribution(zoo, biased):
    """Three tokens out of three each: 27 texts. The biased rule accepts 80% of drafts unseen."""
    target, (prompt,), samples = zoo.target(), prompts_of(3), 500
    options = dict(temperature=2.0, top_k=3, max_tokens=3, ignore_eos=True)
    chances = {(): 1.0}
    for _ in range(3):
        rows = {
            text: processed_logits(target, prompt, [*text, 0], SamplingParams(**options))[-1]
            for text in chances
        }
        chances = {
            (*text, token): chances[text] * float(row.softmax(-1)[token])
            for text, row in rows.items()
            for token in row.topk(3).indices.tolist()
        }

    rule = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.8, 0.64]}
    spec = drafted_by(zoo.noisy(), 2, **(rule if biased else {}))
    with engine(target, spec, batch_sizes=[64], max_num_seqs=64) as llm:
        params = [SamplingParams(seed=seed, **options) for seed in range(samples)]
        seen = Counter(map(tuple, generate(llm, [prompt] * samples, params)))
        assert counters(llm)[1][0] > samples / 4
    chi_square = sum((seen[t] - samples * p) ** 2 / (samples * p) for t, p in chances.items())
    assert (chi_square > 54.05) == biased  # the 99.9% point for 26 degrees of freedom
