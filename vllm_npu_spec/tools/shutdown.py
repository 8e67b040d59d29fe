"""Stop an engine that runs in this process."""

from typing import Any


def shut_down(llm: Any) -> None:
    try:
        llm.llm_engine.engine_core.shutdown()
    except AttributeError as error:
        if error.name != "empty_host_cache":  # vLLM's last step, which torch 2.11 lacks
            raise
