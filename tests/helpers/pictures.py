"""Run requests with pictures, and judge them by transformers."""

from functools import partial

from tests.helpers.drafts import forced_acceptance
from tests.helpers.engine import drafted_by, engine, greedy, stats_of
from tests.helpers.models import heads
from tests.helpers.models.seeing import SPECIAL
from tests.helpers.oracle import assert_sampled

# transformers would take a generated placeholder for a picture's.
text_only = partial(greedy, logit_bias=dict.fromkeys(SPECIAL, -100.0))
seeing_engine = partial(engine, batch_sizes=[4], max_num_batched_tokens=64, max_num_seqs=4)


def drafter_of(zoo, target, forced=False):
    """Its config, and for a `Looking` its cache-free drafts."""
    more = forced_acceptance(2) if forced else {}
    if target.mtp:
        return {"method": "mtp", "num_speculative_tokens": 2, **more}, lambda x: x.mtp_drafts
    head = heads.specforge(zoo, target)
    return drafted_by(head, 2, "eagle3", **more), lambda x: partial(head.module.drafts, x)


def assert_sees(llm, requests, length=8, exact=None):
    """Greedy and sampled, in one batch."""
    options = [{"temperature": n % 2, "seed": n, "repetition_penalty": 1.1} for n in range(9)]
    params = [text_only(length, **each) for each in options[: len(requests)]]
    results = llm.generate([each.request for each in requests], params, use_tqdm=False)
    for each, result, own in zip(requests, results, params, strict=True):
        output = result.outputs[0]
        assert result.prompt_token_ids == each.prompt
        assert len(output.token_ids) == length, output.stop_reason
        tokens = list(output.token_ids)
        assert_sampled(
            each.checkpoint, each.prompt, tokens, own, exact=llm.exact if exact is None else exact
        )
    stats = stats_of(llm)
    assert stats["replays"] == stats["decode_steps"] > 0
    return results
