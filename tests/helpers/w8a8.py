"""Judge an engine on W8A8 weights by a reference that holds the dequantized tensors.

The last bit of a float can flip an activation's rounding, and all that follows then drifts. So even
in float32, tokens and drafts get the margin of half precision.
"""

from functools import partial

import torch

from tests.helpers.drafts import assert_best_drafts, watch_drafts
from tests.helpers.engine import (
    EXACT,
    assert_greedy,
    engine,
    greedy,
    logits_of,
    prompts_of,
    run,
    stats_of,
)

PROMPTS = prompts_of(1, 2, 3, 20)
small_engine = partial(engine, batch_sizes=[4], max_num_batched_tokens=32, max_num_seqs=4)


def assert_matches(llm, checkpoint, exact=EXACT):
    """In float32 some logprobs must also be exact, which no other way of rounding achieves."""
    errors = []
    for prompt, result in zip(PROMPTS, run(llm, PROMPTS, greedy(8, logprobs=0)), strict=True):
        output = result.outputs[0]
        tokens = list(output.token_ids)
        assert_greedy(checkpoint, [prompt], [tokens], exact=False)
        rows = logits_of(checkpoint.module, prompt, tokens).log_softmax(-1)
        for token, found, row in zip(tokens, output.logprobs, rows, strict=True):
            errors.append(abs(found[token].logprob - row[token]))
    errors = torch.stack(errors)
    if exact:
        assert (errors < 1e-4).sum() >= len(errors) / 4
    assert errors.median() < (0.02 if exact else 0.1)
    assert stats_of(llm)["replays"] > 0


def assert_drafts_are_best(llm, reference, k):
    assert_best_drafts(watch_drafts(llm, PROMPTS[1:], greedy(10)), reference, k, exact=False)
