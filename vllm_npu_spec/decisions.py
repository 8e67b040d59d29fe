"""What the engine will do, decided once in the front end from the target and the drafter together.

The scheduler and every worker must agree on these, so they read this record and derive nothing.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

# The record travels on vLLM's scheduler config. Each engine has its own, and every copy of the
# engine's config that vLLM makes for a drafter or a worker keeps it.
ATTRIBUTE = "npu_spec_decisions"
# Each segment of a riding prompt reads the keys before it. Past so many extra reads, an eager step,
# which reads them once, is the faster.
REREAD_TOKENS = 1 << 17


class Int8Cache(NamedTuple):
    """Of sparse attention."""

    latents: bool = False
    indexer: bool = False
    index_layers: frozenset[int] = frozenset()  # if the checkpoint allows it only for some


@dataclass(frozen=True)
class Decisions:
    draft_counts: tuple[int, ...]  # the values of k that a step may use, rising; each has graphs
    adaptive: bool  # The workers pick among them from measured step times.
    lookup: bool  # The drafter may be overruled by a match in the request's own text.
    draft_window: int | None  # The drafter attends to at most so many tokens.
    # How far the scheduler's lengths may be ahead of the device's, since it counts the drafts of
    # unread steps as accepted. 0 if it never is, or if the host always waits.
    slack: int
    waits: bool  # The scheduler runs ahead, but attention needs each step's exact lengths.
    graph_sizes: tuple[int, ...]  # in segments, rising; empty without graphs
    most_segments: int  # in any batch
    spare_blocks: int  # that each cache tensor has beyond those that the scheduler hands out
    # Sliding windows free their blocks if that pays for texts of this length. None: they never do.
    grouping_len: int | None
    snapshots: bool  # Recurrent state is also kept in blocks, for the prefix cache or a peer.
    int8_cache: Int8Cache
    binds_cpus: bool  # Each worker keeps to the host's cores beside its card.
    eager_drafter: bool  # Only the target is captured.
    lockstep: bool  # Data-parallel ranks share their experts, and so step together.
    fused: bool  # The device may use its fused operators.
    pinned_ways: tuple[tuple[str, str], ...]  # works, each with the only way that it may take
    preferred_ways: tuple[tuple[str, str], ...]  # and those with a way to take if it is right
    proof_seconds: float  # after which a trial counts as hung. With 0, no way is proved or timed.

    @staticmethod
    def of(config: Any) -> "Decisions":
        """Of the engine that this `VllmConfig` belongs to."""
        return getattr(config.scheduler_config, ATTRIBUTE)
