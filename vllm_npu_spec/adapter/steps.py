"""One step as vLLM drives it: take in the schedule, then launch and wrap the result."""

from functools import partial

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from vllm_npu_spec.adapter.connectors.transfers import launch_with_transfers
from vllm_npu_spec.adapter.hidden_states import StateFiles
from vllm_npu_spec.adapter.new_weights import IS_FIRST, RESET_AT, NotedOutput
from vllm_npu_spec.adapter.output import StepOutput
from vllm_npu_spec.adapter.routed_experts import RoutedExperts
from vllm_npu_spec.adapter.schedule import read_masks, read_schedule
from vllm_npu_spec.runner.runner import Runner
from vllm_npu_spec.runner.schedule import GrammarMasks, Schedule
from vllm_npu_spec.training.calls import Training

ASLEEP = "The engine is asleep. Call wake_up."
UNFIT_PEER = "Another data-parallel rank is waiting for a complete weight update."


class Steps:
    connector: ActiveKVConnector | None = None
    routed_experts: RoutedExperts | None = None
    scheduled: tuple[str, ...] = ()
    _waiting: tuple[SchedulerOutput, Schedule] | None = None  # until `launch`

    def __init__(self, runner: Runner, training: Training) -> None:
        self.runner, self.training, self.config = runner, training, runner.config

    def take(self, output: SchedulerOutput) -> ModelRunnerOutput | None:
        """Only takes in the changes. The step needs the grammar's masks, which come next."""
        cache, requests = self.runner.step.cache, self.runner.requests
        schedule = read_schedule(output, self.config.speculative_config)
        if self.connector:
            self.connector.handle_preemptions(output)
        if self.routed_experts:
            self.routed_experts.begin_step(output.aux_output_connector_metadata)
        requests.end(schedule.ended)
        if requests.pictures and getattr(output, IS_FIRST, False):
            requests.pictures.reset()
        if not self.training.sleeper.asleep:
            if schedule.num_tokens:
                self.training.before_step(not requests, getattr(output, RESET_AT, 0))
            if output.new_block_ids_to_zero:
                cache.zero_blocks(output.new_block_ids_to_zero)
            if output.kv_cache_block_copies:
                cache.copy_blocks(output.kv_cache_block_copies)
            requests.update_from(schedule)
        if not schedule.num_tokens:  # Transfers start and end in such steps too.
            return (
                self.connector.no_forward(output) if self.connector else EMPTY_MODEL_RUNNER_OUTPUT
            )
        self._waiting, self.scheduled = (output, schedule), tuple(schedule.num_tokens)
        return None

    def launch(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | None:
        if self._waiting is None:  # `take` has failed. On None, vLLM raises its error.
            return None
        (original, schedule), self._waiting, connector = self._waiting, None, self.connector
        if self.training.sleeper.asleep:  # A caller has resumed the scheduler alone.
            names = list(schedule.num_tokens)
            errors = dict.fromkeys(names, _unavailable(ASLEEP))
            return NotedOutput(names, [[] for _ in names], errors=errors)
        launch = partial(self._launch, schedule, read_masks(grammar_output))
        output = launch_with_transfers(connector, original, launch) if connector else launch()
        return output if self.config.scheduler_config.async_scheduling else output.get_output()

    def idle(self) -> None:
        """With no requests of its own, a rank cannot wait for a sign that an update has ended."""
        if not self.training.sleeper.asleep:
            self.training.before_step(is_idle=False, reset_at=float("inf"))
            self.runner.idle()

    def _launch(self, schedule: Schedule, masks: GrammarMasks) -> AsyncModelRunnerOutput:
        launcher, requests = self.runner.launcher, self.runner.requests
        result = self.runner.launch(schedule, masks)
        is_first, launcher.has_new_weights = launcher.has_new_weights, False
        if requests.adapters and requests.adapters.has_changed:
            is_first, requests.adapters.has_changed = True, False
        refused = requests.refusals.keys() & schedule.num_tokens.keys()
        errors = {
            name: RequestError("validation_error", requests.refusals[name]) for name in refused
        }
        if reason := launcher.unfitness() or UNFIT_PEER * launcher.has_unfit_peer:
            errors = dict.fromkeys(schedule.num_tokens, _unavailable(reason))
            launcher.has_new_weights = True  # The blocks that this step caches are wrong.
        routes = self.routed_experts.reader(result) if self.routed_experts else None
        files = StateFiles.of(self.config)
        writers = files.writers(result, requests) if files else {}
        return StepOutput(result, is_first, errors, routes, writers)


def _unavailable(reason: str) -> RequestError:
    return RequestError("weights_unavailable", reason, retryable=True)
