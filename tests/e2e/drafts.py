"""Watch the drafts on the device, step by step, and compare them with a cache-free reference."""

from itertools import count

import torch
from vllm.inputs import TokensPrompt

from tests.e2e.engine import EXACT

_ids = count()


def forced_acceptance(k):
    """A random head is never right. This accepts 0 to k of its drafts anyway, equally often."""
    rates = [(k - position) / (k + 1) for position in range(k)]
    return {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}


def read_rows(worker):
    """The text and the drafts of each request that has finished its prompt."""
    rows, found = worker.runner.step.rows, {}
    for name, request in worker.runner.requests.items():
        length = int(rows.computed[request.row]) + 1
        if length > len(request.prefill):
            tokens = rows.tokens[request.row, : length + int(rows.drafted[request.row])].tolist()
            found[name] = tokens[:length], tokens[length:]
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


def assert_drafts_match(histories, reference, k):
    """`reference(text, k)` gives the drafts. Every accepted count from 0 to k must have come up."""
    states = [state for history in histories for state in history]
    wrong = [(len(text), drafts) for text, drafts in states if drafts != reference(text, k)]
    # In half precision a near tie changes a draft, and then all that follow it.
    assert len(wrong) <= (0 if EXACT else 0.4 * len(states)), wrong
    lengths = [torch.tensor([len(text) for text, _ in history]) for history in histories]
    assert {gain for each in lengths for gain in each.diff().tolist()} >= set(range(1, k + 2))
