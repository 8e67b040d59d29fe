"""How far a choice is from the reference's, in logits, and how far it may be."""

import os
import warnings

import torch

DTYPE = os.environ.get("TEST_DTYPE", "float32")
EXACT = DTYPE == "float32"  # of an engine that is started with DTYPE
TIE = 1e-4
HALF_MARGIN = 0.35  # in logits, whose standard deviation is about 3 in the tiny models


def is_exact(config):
    """Whether an engine must give the reference's very tokens.

    With int8 layers, the last bit of a float can flip an activation's rounding, even in float32.
    """
    return config.model_config.dtype == torch.float32 and not config.model_config.quantization


def gaps_to_best(logits, tokens):
    """[tokens]: how much each token's logit lacks to be the best of its row."""
    return logits.amax(-1) - logits.gather(1, torch.tensor(tokens)[:, None])[:, 0]


def lead_of(logits, token):
    """How far a token is ahead of all others in `logits` [vocab]; negative if it is behind."""
    return logits[token] - logits.index_fill(0, torch.tensor(token), -torch.inf).max()


def assert_no_gaps(gaps, exact, what="token"):
    """Ties are excused, and in float32 counted in a warning."""
    margin = TIE if exact else HALF_MARGIN
    worst = int(gaps.argmax())
    assert gaps[worst] < margin, f"{what} {worst} is {float(gaps[worst]):.4f} below the best"
    if exact and (ties := int((gaps > 0).sum())):
        warnings.warn(f"excused {ties} tied tokens", stacklevel=2)
