"""How a step ran: as a replay, or eagerly and why."""

from enum import Enum

# A mode may end with this and a count, as vLLM has no other way from a worker to the metrics.
COPIED = ", copied "


class StepKind(Enum):
    """A value is the step's mode in vLLM's graph statistics, which carry it to the front end."""

    REPLAYED = "FULL"
    EAGER_PREFILL = "NONE (prefill)"  # A prefill fit no graph.
    EAGER_SIZE = "NONE (size)"  # The decodes alone exceed the largest graph.
    EAGER_NO_GRAPHS = "NONE"
