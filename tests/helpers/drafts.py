"""Watch the drafts on the device, step by step, and compare them with a cache-free reference."""

from itertools import count

import torch
from vllm import SamplingParams
from vllm.inputs import TokensPrompt

from tests.helpers.copies import Drafts, assert_copies_are_real, copied_places
from tests.helpers.engine import EXACT, assert_best, logits_along
from tests.helpers.margins import HALF_MARGIN, assert_no_gaps, gaps_to_best
from tests.helpers.oracle import assert_drawn, process
from vllm_npu_spec.spec_decode.proposer import CANDIDATES

_ids = count()


def forced_acceptance(k):
    """A random head is never right. This accepts 0 to k of its drafts anyway, equally often."""
    rates = [(k - position) / (k + 1) for position in range(k)]
    return {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}


def read_rows(worker):
    """The text and the drafts of each request that has finished its prompt."""
    rows, lookup, found = worker.runner.step.rows, worker.runner.step.lookup, {}
    for name, request in worker.runner.requests.items():
        length = int(rows.computed[request.row]) + 1
        if length > len(request.prefill):
            tokens = rows.tokens[request.row, : length + int(rows.drafted[request.row])].tolist()
            drafts = Drafts(tokens[length:])
            if lookup:
                drafts.copied = copied_places(
                    lookup.trust.records[request.row, : len(drafts)].cpu()
                )
            found[name] = tokens[:length], drafts
    return found


def submit(llm, prompt, params):
    name = f"request-{next(_ids)}"
    llm.llm_engine.add_request(name, TokensPrompt(prompt_token_ids=prompt), params)
    return name


def watch_drafts(llm, prompts, params):
    """Return, for each request, its (text, drafts) after every step."""
    for prompt in prompts:
        submit(llm, prompt, params)
    seen = {}
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        for name, state in llm.collective_rpc(read_rows)[0].items():
            if state not in seen.setdefault(name, []):
                seen[name].append(state)
    return list(seen.values())


def assert_best_drafts(histories, reference, k, exact=EXACT):
    """`reference` is a head's `drafts`, bound to its target.

    Each draft is judged on the reference's logits given the drafts before it, as lookup, or a near
    tie in half precision, changes a draft and then all that follow it.
    """
    states = [state for history in histories for state in history]
    assert {len(drafts) for _, drafts in states} == {k}
    for text, drafts in states:
        if exact and not drafts.copied:
            assert drafts == reference(text, k), f"after {len(text)} tokens"
        else:
            assert_copies_are_real(text, drafts, drafts.copied)
            own = drafts.before_lookup()
            gaps = gaps_to_best(logits_along(reference, text, drafts), own)
            assert_no_gaps(gaps, exact, f"after {len(text)} tokens, draft")


def assert_drafts_match(histories, reference, k, exact=EXACT):
    """And every accepted count from 0 to k must have come up."""
    assert_best_drafts(histories, reference, k, exact)
    lengths = [torch.tensor([len(text) for text, _ in history]) for history in histories]
    assert {gain for each in lengths for gain in each.diff().tolist()} >= set(range(1, k + 2))


def assert_drafts_are_drawn(text, drafts, drafter, params, exact=EXACT):
    """As the target's noise and the request's cut-offs pick among the drafter's best tokens.

    `drafter(text, drafts)` gives the reference's logits before each draft.
    """
    assert_copies_are_real(text, drafts, drafts.copied)
    logits, drafts = drafter(text, drafts), drafts.before_lookup()
    if not params.temperature:
        return assert_best(logits, drafts, exact)
    names = "temperature", "top_k", "top_p", "min_p"
    cut_offs = SamplingParams(**{name: getattr(params, name) for name in names})

    def kept(leeway):
        floor = logits.topk(CANDIDATES).values[:, -1:] - leeway * HALF_MARGIN
        rows = logits.masked_fill(logits < floor, -torch.inf)
        return torch.stack([process(row, text, [], cut_offs, leeway) for row in rows])

    most, least = (kept(0 if exact else leeway) for leeway in (1, -1))
    assert_drawn(drafts, params.seed, len(text), most, least, exact)
