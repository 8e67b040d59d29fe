"""Keys and values that older weights computed must not outlive them.

vLLM passes `reload_weights` to the workers without telling its scheduler. So a worker marks the
output of its first step on new weights, and the scheduler then starts everything over.
"""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput


class FirstOnNewWeights(ModelRunnerOutput):
    pass


class ForgetsOldWeights(Scheduler):
    _is_empty = True  # Nothing was computed since the cache was last reset.
    _began_empty: SchedulerOutput | None = None

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        done = super().reset_prefix_cache(*args, **kwargs)
        self._is_empty |= done
        return done

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        if self._is_empty and step.total_num_scheduled_tokens:
            self._is_empty, self._began_empty = False, step
        return step

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        if isinstance(output, FirstOnNewWeights) and step is not self._began_empty:
            self.reset_prefix_cache(reset_running_requests=True)  # which also drops this output
        return super().update_from_output(step, output)
