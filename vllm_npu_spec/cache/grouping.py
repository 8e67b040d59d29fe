"""Divide the layers among cache groups, so that sliding windows can free their blocks.

All groups draw block ids from one pool, so their pages lie over each other in memory, and a block
costs the bytes of the widest group. Groups of equal size therefore waste the least.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from vllm_npu_spec.cache.declarations import PagedTensor, Pages

MOST_GROUPS = 8  # Each costs every pass a dozen launches, and the scheduler a manager.


class Grouping(NamedTuple):
    window: int | None  # A request keeps the blocks of so many tokens; None keeps all.
    layers: list[str]


def lanes_of(groups: list[Grouping], pages: Mapping[str, Pages]) -> Counter[PagedTensor]:
    """How many tensors of each kind the pool needs, for any group to find all of its own."""
    lanes: Counter[PagedTensor] = Counter()
    for group in groups:
        lanes |= Counter(tensor for layer in group.layers for tensor in pages[layer].tensors)
    return lanes


def group_layers(pages: Mapping[str, Pages], max_len: int | None) -> list[Grouping]:
    """The grouping that suits short and long texts best. Without `max_len`, there is one group."""
    single = [Grouping(None, list(pages))]
    if max_len is None:
        return single
    by_window: dict[int | None, list[str]] = defaultdict(list)
    for name, each in pages.items():
        by_window[each.window if each.window and each.window < max_len else None].append(name)

    def cut(size: int) -> list[Grouping]:
        groups = []
        for window, layers in by_window.items():
            is_divisible = all(pages[layer].any_group for layer in layers)
            count = -(-len(layers) // size) if is_divisible else 1
            groups += [Grouping(window, layers[first::count]) for first in range(count)]
        return groups

    def cost(groups: list[Grouping]) -> float:
        """The bytes for a token of a short text, plus those for a token of the longest."""
        width = sum(count * lane.nbytes for lane, count in lanes_of(groups, pages).items())
        return width * sum(1 + (group.window or max_len) / max_len for group in groups)

    candidates = [single, *map(cut, range(len(pages), 0, -1))]
    return min((groups for groups in candidates if len(groups) <= MOST_GROUPS), key=cost)
