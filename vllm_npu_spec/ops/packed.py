"""Weights in a device's own form, with the function that uses them."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class Packed(Generic[Result]):
    """A call is `function(*weights, *inputs)`.

    The function holds no tensor of its own, so `tensors` lists all that a graph reads of it.
    Weights may nest in tuples, lists and other `Packed` objects.
    """

    def __init__(self, function: Callable[..., Result], *weights: Any) -> None:
        self.function, self.weights = function, _detached(weights)

    def __call__(self, *inputs: Any) -> Result:
        return self.function(*self.weights, *inputs)

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in _leaves(self) if isinstance(leaf, Tensor)]

    def fits(self, other: "Packed") -> bool:
        """A device may choose its form by the values, so the same layer need not fit."""
        return list(map(_form, _leaves(self))) == list(map(_form, _leaves(other)))

    def refill(self, other: "Packed") -> None:
        """Take the values of one that fits, at the addresses that the graphs hold."""
        for own, new in zip(self.tensors(), other.tensors(), strict=True):
            own.copy_(new)


def _detached(tree: Any) -> Any:
    """A view would keep its base's memory through a sleep."""
    if isinstance(tree, tuple | list):
        branches = map(_detached, tree)
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return tree.detach() if isinstance(tree, Tensor) else tree


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Packed):
        tree = tree.function, tree.weights
    if isinstance(tree, tuple | list):
        for branch in tree:
            yield from _leaves(branch)
    else:
        yield tree


def _form(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf
