"""How much of the sampler a step runs, and which of those choices have graphs."""

from enum import IntFlag

# A variant that only saves passes over the logits gets a graph only from this many logits on.
MANY_LOGITS = 1 << 21


class Variant(IntFlag):
    """A step needs the union of what its requests need. Higher values cost more."""

    GREEDY = 0
    RANDOM = 1
    SHORTLIST = 2 | RANDOM  # cut-offs that the highest few logits decide
    SORT = 4 | SHORTLIST  # any cut-off
    LOGPROBS = 8
    PROCESSORS = 16  # grammars, biases, bans and penalties
    FULL = SORT | LOGPROBS | PROCESSORS


def captured_variants(num_logits: int, skips_rows: bool) -> list[Variant]:
    """Kernels that skip the rows without a cut-off need no variant that leaves cut-offs out."""
    variants = [Variant.GREEDY, Variant.SORT, Variant.FULL]
    if not skips_rows:
        variants.append(Variant.RANDOM)
    if num_logits >= MANY_LOGITS:
        variants.append(Variant.SORT | Variant.LOGPROBS)
        if not skips_rows:
            variants += [Variant.SHORTLIST, Variant.SHORTLIST | Variant.LOGPROBS]
    return variants
