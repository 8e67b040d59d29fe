"""What the target alone would sample: vLLM's options in a few lines, on transformers' logits."""

from functools import partial

import torch
import torch.nn.functional as F
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.helpers.engine import EXACT, assert_best, logits_of
from tests.helpers.margins import HALF_MARGIN, assert_no_gaps
from tests.helpers.models.targets import EOS, make_tokenizer
from vllm_npu_spec.ops import noise

TOKENIZER = make_tokenizer()


def process(logits, prompt, output, params, leeway=0):
    """The logits [vocab] that the token after `output` is drawn from.

    Rounding can move a token across a cut-off. A `leeway` of 1 keeps all that may stay, and one of
    -1 only those that must.
    """
    logits, vocab = logits.clone(), len(logits)
    if params.allowed_token_ids:
        allowed = torch.isin(torch.arange(vocab), torch.tensor(params.allowed_token_ids))
        logits[~allowed] = -torch.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(output) < params.min_tokens:
        logits[[EOS, *params.stop_token_ids]] = -torch.inf
    text = torch.tensor([prompt + output])
    logits = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(text, logits[None])
    counts = torch.bincount(text[0, len(prompt) :], minlength=vocab)
    logits = logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    for word in params.bad_words or ():
        for *rest, last in (TOKENIZER.encode(word), TOKENIZER.encode(" " + word)):
            # vLLM bans the spaced form only if it has as many tokens, which bytes never do.
            if len(rest) < len(word) and output[len(output) - len(rest) :] == rest:
                logits[0, last] = -torch.inf
    if not params.temperature:
        return logits[0]
    top_p = params.top_p if params.top_p == 1 else min(1, max(0, params.top_p + 0.1 * leeway))
    scaled = logits / params.temperature
    kept = MinPLogitsWarper(params.min_p)(text, scaled)
    kept = TopKLogitsWarper(params.top_k if params.top_k > 0 else vocab)(text, kept)
    kept = TopPLogitsWarper(float(top_p))(text, kept)
    if not leeway or torch.equal(kept, scaled):
        return kept[0]
    floor = kept[kept > -torch.inf].min() - leeway * HALF_MARGIN / params.temperature
    return scaled[0].masked_fill(scaled[0] < floor, -torch.inf)


def processed_logits(checkpoint, prompt, output, params, leeway=0, forced=None):
    """`forced(text)` gives the only token that may follow a text, or None."""
    raw = enumerate(logits_of(checkpoint.module, prompt, output))
    rows = torch.stack([process(row, prompt, output[:i], params, leeway) for i, row in raw])
    for i, row in enumerate(rows if forced else ()):
        if (token := forced(prompt + output[:i])) is not None:
            row.fill_(-torch.inf)[token] = 0
    return rows


def merits(logits, seed, positions):
    """Of each block [n, blocks] and of each token in its block [n, blocks, 128], with the noise."""
    blocks = F.pad(logits, (0, -logits.shape[1] % 128), value=-torch.inf).unflatten(1, (-1, 128))
    keys = noise.keys(torch.tensor([noise.seed_words(seed)]), positions)
    gumbel = noise.gumbel(keys, torch.arange(128 + blocks.shape[1]))
    return blocks.logsumexp(-1) + gumbel[:, 128:], blocks + gumbel[:, None, :128]


def assert_drawn(tokens, seed, first_position, most, least, exact=EXACT):
    """Each token is in the block that the noise picks, and is the one that it picks there.

    `most` and `least` are the logits with the most and the fewest tokens that cut-offs may leave.
    """
    places, tokens = torch.arange(len(tokens)), torch.tensor(tokens)
    (outer, inner), (outer_rivals, inner_rivals) = (
        merits(logits, seed, places + first_position) for logits in (most, least)
    )
    block, offset = tokens // 128, tokens % 128
    assert_no_gaps((outer_rivals.amax(-1) - outer[places, block]).clamp(min=0), exact)
    gaps = inner_rivals[places, block].amax(-1) - inner[places, block, offset]
    assert_no_gaps(gaps.clamp(min=0), exact)  # A token that cannot have stayed gives NaN or inf.


def assert_sampled(checkpoint, prompt, output, params, seed=None, forced=None, exact=EXACT):
    """Greedy or seeded, each token is the one that the target alone would give."""
    logits = partial(processed_logits, checkpoint, prompt, output, params, forced=forced)
    most = least = logits()
    if not params.temperature:
        return assert_best(most, output, exact)
    if not exact:
        most, least = logits(leeway=1), logits(leeway=-1)
    assert_drawn(output, params.seed if seed is None else seed, len(prompt), most, least, exact)
