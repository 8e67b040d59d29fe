"""Each piece of work has one or more ways, and the engine uses those that its card has proved."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

TORCH = "torch"  # the way that uses only torch's own operators
ANY_SIZE = 1 << 30

Sizes = Mapping[str, Any]  # what a trial needs to know of a layer
Choice = list[tuple[int, str]]  # by rising size: the most segments of a batch, and their way
Method = TypeVar("Method", bound=Callable[..., Any])


class Way(NamedTuple):
    name: str
    fused: bool = False  # `npu_spec.fused: false` rules it out.
    last_resort: bool = False  # It is far slower than the others, and tried only if they fail.
    suits: Callable[[Sizes], bool] = lambda sizes: True


class Work(NamedTuple):
    ways: tuple[Way, ...]  # the plainest first
    by_size: bool = False  # Batches of different sizes may take different ways.
    # The way sets the cache's layout. Two hosts must agree on that, so timing has no say.
    sets_layout: bool = False


Offers = Mapping[str, Work]  # each after the works that its own ways use


def either(name: str, fused: bool = False, only_if_needed: bool = False) -> Work:
    """Work that has one way beside torch's."""
    return Work((Way(TORCH, last_resort=only_if_needed), Way(name, fused)))


class Ways(dict[str, Choice]):
    """The ways in use, by work."""

    @classmethod
    def unproved(cls, offers: Offers) -> "Ways":
        return cls({name: [(ANY_SIZE, work.ways[-1].name)] for name, work in offers.items()})

    def of(self, work: str, segments: int = 1) -> str:
        return next((way for most, way in self.get(work, ()) if segments <= most), TORCH)

    def uses(self, work: str, way: str) -> bool:
        return any(way == each for _, each in self.get(work, ()))

    def in_words(self) -> dict[str, str]:
        return {
            work: ", ".join(way if n == ANY_SIZE else f"{way} up to {n}" for n, way in choice)
            for work, choice in self.items()
        }


def unless_torch(work: str) -> Callable[[Method], Method]:
    """For a device's kernel. While `work` is left to torch, the one that it overrides runs."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.ways.of(work) == TORCH:
                return getattr(self.plain, method.__name__)(self, *args, **kwargs)
            return method(self, *args, **kwargs)

        return cast(Method, call)

    return decorate
