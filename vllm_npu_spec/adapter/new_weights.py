"""What the scheduler must learn from a worker whose weights change.

vLLM passes updates to the workers without telling its scheduler. So a worker marks the output of
its first step on new weights, and the scheduler then starts everything over. In the same way a
worker ends the requests that it cannot serve, since an exception would end the engine.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from vllm_npu_spec.log import logger

RESET_AT = "npu_spec_reset_at"  # on a schedule: when a caller last reset the prefix cache
IS_FIRST = "npu_spec_is_first"  # on a schedule: nothing is cached before it


@dataclass
class NotedOutput(ModelRunnerOutput):
    is_first_on_new_weights: bool = False
    errors: dict[str, RequestError] = field(default_factory=dict)

    def refuse(self, name: str, error: RequestError) -> None:
        self.errors[name] = error
        self.sampled_token_ids[self.req_ids.index(name)] = []
        self.prompt_logprobs_dict.pop(name, None)


class ForgetsOldWeights(Scheduler):
    _is_empty = True  # Nothing was computed since the cache was last reset.
    _began_empty: SchedulerOutput | None = None
    _reset_at = 0.0

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        done = super().reset_prefix_cache(*args, **kwargs)
        self._is_empty |= done
        if done:  # Trainers reset only the prefix cache, though the tower has changed too.
            self.reset_encoder_cache()
        self._reset_at = time.time()
        return done

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        step = super().schedule(*args, **kwargs)
        setattr(step, RESET_AT, self._reset_at)
        if self._is_empty and step.total_num_scheduled_tokens:
            self._is_empty, self._began_empty = False, step
            setattr(step, IS_FIRST, True)
        return step

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        if isinstance(output, NotedOutput):
            self.grammar_compile_error_reqs |= output.errors  # vLLM ends each with its error.
            if output.is_first_on_new_weights and step is not self._began_empty:
                by_caller = self._reset_at
                self.reset_prefix_cache(reset_running_requests=True)  # which drops this output
                self._reset_at = by_caller
        by_client = super().update_from_output(step, output)
        if getattr(output, "errors", None):
            for each in (x for outputs in by_client.values() for x in outputs.outputs if x.error):
                each.stop_reason = each.error.message  # An offline `LLM` drops the error itself.
                logger.warning("Request %s was refused: %s", each.request_id, each.stop_reason)
        return by_client
