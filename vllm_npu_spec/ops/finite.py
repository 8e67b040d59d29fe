"""Keep a token that has overflowed from the positions before it."""

from torch import Tensor


def finite(x: Tensor) -> Tensor:
    """A copy with 0 for each NaN and infinity.

    A mask gives a later token the weight 0. If that token has overflowed, 0 * NaN would still
    spoil every position before it, so attention must only ever mix finite values.
    """
    return x.nan_to_num(0, 0, 0)
