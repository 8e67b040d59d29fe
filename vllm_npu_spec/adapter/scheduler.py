"""Add what the plugin's features need to the scheduler in use."""

from typing import Any

from vllm.config import SchedulerConfig, VllmConfig


class SessionSchedulerConfig(SchedulerConfig):
    """Setting `scheduler_cls` instead would displace the user's, and make vLLM warn at start-up."""

    def get_scheduler_cls(self) -> Any:
        from vllm.v1.core.sched.scheduler import Scheduler

        from vllm_npu_spec.adapter.new_weights import ForgetsOldWeights
        from vllm_npu_spec.adapter.request_extras import RequestExtras
        from vllm_npu_spec.adapter.sessions import Sessions
        from vllm_npu_spec.adapter.snapshots import StopsForSnapshots

        chosen = super().get_scheduler_cls()
        if not (isinstance(chosen, type) and issubclass(chosen, Scheduler)):
            raise ValueError(
                f"vllm-npu-spec cannot serve streaming input with --scheduler-cls "
                f"{self.scheduler_cls}. Give a subclass of vLLM's Scheduler or AsyncScheduler."
            )
        ours = Sessions, ForgetsOldWeights, RequestExtras, StopsForSnapshots
        return type(chosen.__name__, (*ours, chosen), {})


def configure_scheduler(config: VllmConfig) -> None:
    if not isinstance(config.scheduler_config, SessionSchedulerConfig):
        # A copy, as the constructor would derive and log the limits a second time.
        extended: Any = object.__new__(SessionSchedulerConfig)
        vars(extended).update(vars(config.scheduler_config))
        config.scheduler_config = extended
