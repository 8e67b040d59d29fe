"""What the target alone would sample: vLLM's options in a few lines, on transformers' logits."""

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.e2e.engine import assert_best, logits_of
from tests.models.targets import EOS, VOCAB, make_tokenizer
from vllm_npu_spec.sampling import noise

TOKENIZER = make_tokenizer()


def process(logits, prompt, output, params):
    """The logits [vocab] that the token after `output` is drawn from."""
    logits = logits.clone()
    if params.allowed_token_ids:
        logits[[t for t in range(VOCAB) if t not in params.allowed_token_ids]] = -torch.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(output) < params.min_tokens:
        logits[[EOS, *params.stop_token_ids]] = -torch.inf
    text = torch.tensor([prompt + output])
    logits = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(text, logits[None])
    counts = torch.bincount(text[0, len(prompt) :], minlength=VOCAB)
    logits = logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    for word in params.bad_words or ():
        for *rest, last in (TOKENIZER.encode(word), TOKENIZER.encode(" " + word)):
            # vLLM bans the spaced form only if it has as many tokens, which bytes never do.
            if len(rest) < len(word) and output[len(output) - len(rest) :] == rest:
                logits[0, last] = -torch.inf
    if params.temperature:
        logits = MinPLogitsWarper(params.min_p)(text, logits / params.temperature)
        logits = TopKLogitsWarper(params.top_k if params.top_k > 0 else VOCAB)(text, logits)
        logits = TopPLogitsWarper(params.top_p)(text, logits)
    return logits[0]


def processed_logits(checkpoint, prompt, output, params):
    raw = logits_of(checkpoint.module, prompt, output)
    return torch.stack([process(row, prompt, output[:i], params) for i, row in enumerate(raw)])


def assert_sampled(checkpoint, prompt, output, params, seed=None):
    """Greedy or seeded, each token is the one that the target alone would give."""
    logits = processed_logits(checkpoint, prompt, output, params)
    if params.temperature:
        positions = torch.arange(len(output)) + len(prompt)
        keys = noise.keys(torch.tensor(params.seed if seed is None else seed), positions)
        logits = logits + noise.gumbel(keys[:, None] ^ noise.mix(torch.arange(VOCAB)))
    assert_best(logits, output)
