"""How far a choice is from the reference's, in logits. Half precision may settle a near tie either
way, between two tokens or between two experts."""

from contextlib import contextmanager, suppress

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

TIE = 1e-4
HALF_MARGIN = 0.35  # in logits, whose standard deviation is about 3 in the tiny models
ROUTER_NOISE = 0.03  # on inputs of size 1, which a few layers in bfloat16 change by about 0.01
ROUTINGS = 40


def gaps_to_best(logits, tokens):
    """[tokens]: how much each token's logit lacks to be the best of its row."""
    return logits.amax(-1) - logits.gather(1, torch.tensor(tokens)[:, None])[:, 0]


def lead_of(logits, token):
    """How far a token is ahead of all others in `logits` [vocab]; negative if it is behind."""
    return logits[token] - logits.index_fill(0, torch.tensor(token), -torch.inf).max()


@contextmanager
def nudged_routers(seed):
    """Break the near ties of transformers' MoE routers at random. Yields the routers that ran."""
    generator, routers = torch.Generator().manual_seed(seed), []

    def nudge(module, inputs):
        if type(module).__name__.lower().endswith("topkrouter"):
            routers.append(module)
            noise = ROUTER_NOISE * torch.randn(inputs[0].shape, generator=generator)
            return inputs[0] + noise, *inputs[1:]

    with register_module_forward_pre_hook(nudge):
        yield routers


def least_over_routings(measure):
    """The gaps that `measure()` takes on the reference, each under the routing that suits it.

    Another expert moves the logits by far more than any margin, so such ties are tried instead.
    """
    gaps = measure()
    for seed in range(ROUTINGS):
        if gaps.max() < HALF_MARGIN:
            break
        with nudged_routers(seed) as routers:
            gaps = gaps.minimum(measure())
        if not routers:
            break
    return gaps


def under_some_routing(check):
    """Call `check`, which asserts. If it fails, it must pass with the routers' near ties broken."""
    try:
        return check()
    except AssertionError:
        for seed in range(ROUTINGS):
            with nudged_routers(seed) as routers, suppress(AssertionError):
                return check()
            if not routers:
                break
        raise
