"""Facts that vLLM has at hand when it calls a platform's hook, and does not pass."""

import inspect
from contextvars import ContextVar
from typing import Any

# By the time that a config exists, vLLM has replaced an absent --max-num-seqs by its default.
max_num_seqs_is_default = ContextVar("max_num_seqs_is_default", default=False)


def hook_caller() -> Any:
    """Within a hook, the object whose method called it; None for a plain function."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back.f_locals.get("self")
