"""What the plugin adds to vLLM's scheduler."""

from typing import Any

from vllm.config import VllmConfig


def configure_scheduler(config: VllmConfig) -> None:
    if config.model_config.is_hybrid and config.scheduler_config.scheduler_cls is None:
        config.scheduler_config.scheduler_cls = f"{__name__}.make_scheduler"


def make_scheduler(vllm_config: VllmConfig, **options: Any) -> Any:
    """vLLM's scheduler, but a session of streaming input starts over with each new input.

    vLLM would go on from the session's last token, which accepted drafts or a step that was
    launched ahead may have taken the state beyond.
    """
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    base: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler

    class RestartingScheduler(base):
        def _update_request_as_session(self, session: Any, update: Any) -> bool:
            if updated := super()._update_request_as_session(session, update):
                self._free_request_blocks(session)
                session.num_computed_tokens = 0
            return updated

    return RestartingScheduler(vllm_config=vllm_config, **options)
