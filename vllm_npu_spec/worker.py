"""vLLM's worker interface: load, size the cache, capture, execute."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_tp_group,
    get_world_group,
    init_distributed_environment,
)
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_npu_spec.adapter.cache_groups import layer_configs
from vllm_npu_spec.adapter.connectors.transfers import connect, launch_with_transfers
from vllm_npu_spec.adapter.output import StepOutput
from vllm_npu_spec.adapter.refusals.calls import REFUSED_METHODS, check_reload, refuse
from vllm_npu_spec.adapter.registration import register_with_vllm
from vllm_npu_spec.adapter.schedule import read_masks, read_schedule
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.log import logger
from vllm_npu_spec.runner import assembly, memory
from vllm_npu_spec.runner.reloading import Reloader
from vllm_npu_spec.runner.runner import Runner
from vllm_npu_spec.runner.schedule import GrammarMasks, Schedule


class Worker(WorkerBase):
    runner: Runner
    _waiting: tuple[SchedulerOutput, Schedule] | None = None  # until `sample_tokens`
    _scheduled: tuple[str, ...] = ()
    _has_new_weights = False  # since the last step
    _profiler: Any = None
    _connector: ActiveKVConnector | None = None

    # vLLM's base class has these, and raises without a reason.
    add_lora = staticmethod(partial(refuse, "add_lora"))
    remove_lora = staticmethod(partial(refuse, "remove_lora"))
    pin_lora = staticmethod(partial(refuse, "pin_lora"))
    extend_kv_cache = staticmethod(partial(refuse, "extend_kv_cache"))

    def __getattr__(self, name: str) -> Any:
        """Refusals are not methods, so that a user's `--worker-extension-cls` may define them."""
        if name not in REFUSED_METHODS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return partial(refuse, name)

    def init_device(self) -> None:
        parallel, device = self.parallel_config, get_device()
        if parallel.assigned_physical_gpu_ids is None:
            logical = parallel.get_local_gpu_index(self.local_rank)
        else:  # Off vLLM's own platforms, these are only the cards of this data-parallel rank.
            set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
            logical = self.local_rank
        index = current_platform.logical_device_id_to_visible_device_id(logical)
        if Decisions.of(self.vllm_config).binds_cpus:
            device.bind_cpus()
        device.open(index)
        self.device = device.torch_device
        register_with_vllm()
        seconds = parallel.distributed_timeout_seconds
        init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            index,
            device.binding.dist_backend,
            timedelta(seconds=seconds) if seconds else None,
        )
        destroy_model_parallel()  # An engine that failed to start here may have left its groups.
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, 1, 1, parallel.decode_context_parallel_size
        )
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            self.load_config.load_format = "dummy"
        with set_current_vllm_config(self.vllm_config):
            step, models = assembly.load(get_device(), self.vllm_config)
        self.cache, self._reloader = step.cache, Reloader(self.vllm_config, models, step.rows)
        self.runner = Runner(get_device(), self.vllm_config, step)
        # Hosts finish loading minutes apart, and the cards' first collective would time out.
        get_world_group().barrier()

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return layer_configs(self.cache, self.parallel_config.decode_context_parallel_size)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """Nominal: the scheduler sees only block ids, and `Cache` lays out the memory."""
        return ["LBNHC"]

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        return memory.kv_cache_bytes(self.runner.launcher)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        device, transfers = get_device(), self.kv_transfer_config is not None
        spare = Decisions.of(self.vllm_config).spare_blocks
        alignment = device.transfer_alignment if transfers else 1
        self.cache.allocate(kv_cache_config.num_blocks, spare, alignment)
        if transfers:
            proposer = self.runner.step.proposer
            drafter_caches = proposer is not None and proposer.model is not None
            self._connector = connect(self.vllm_config, self.cache, kv_cache_config, drafter_caches)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        """By pipeline rank and tensor rank."""
        metadata = self._connector and self._connector.kv_connector.get_handshake_metadata()
        return {(0, get_tp_group().rank_in_group): metadata} if metadata else None

    def next_kv_transfer_poll_time(self) -> float | None:
        return self._connector.next_poll_time() if self._connector else None

    def poll_kv_transfers(self) -> None:
        if self._connector:
            self._connector.poll()

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.runner.launcher.capture_all()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        """Only takes in the changes. The step needs the grammar's masks, which come next."""
        if self._profiler:
            self._profiler.step()
        if self._connector:
            self._connector.handle_preemptions(scheduler_output)
        if scheduler_output.new_block_ids_to_zero:
            self.cache.zero_blocks(scheduler_output.new_block_ids_to_zero)
        if scheduler_output.kv_cache_block_copies:
            self.cache.copy_blocks(scheduler_output.kv_cache_block_copies)
        schedule = read_schedule(scheduler_output, self.speculative_config)
        self.runner.requests.update_from(schedule)
        if not schedule.num_tokens:
            if self._connector:  # Transfers start and end in steps without tokens too.
                return self._connector.no_forward(scheduler_output)
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._waiting, self._scheduled = (scheduler_output, schedule), tuple(schedule.num_tokens)
        return None

    @torch.inference_mode()
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | None:
        if self._waiting is None:  # `execute_model` has failed. On None, vLLM raises its error.
            return None
        (original, schedule), self._waiting, connector = self._waiting, None, self._connector
        launch = partial(self._launch, schedule, read_masks(grammar_output))
        output = launch_with_transfers(connector, original, launch) if connector else launch()
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def _launch(self, schedule: Schedule, masks: GrammarMasks) -> AsyncModelRunnerOutput:
        if self._reloader.is_incomplete:
            raise RuntimeError("A reload failed halfway, so the weights are mixed. Start again.")
        is_first, self._has_new_weights = self._has_new_weights, False
        return StepOutput(self.runner.launch(schedule, masks), is_first)

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds | None:
        if not self.speculative_config:
            return None
        running = self.runner.requests
        scheduled = {name: running[name] for name in self._scheduled if name in running}
        drafts = self.runner.grammars.show_drafts(scheduled)
        return DraftTokenIds(list(drafts), list(drafts.values()))

    @torch.inference_mode()
    def execute_dummy_batch(self) -> None:
        self.runner.idle()

    @torch.inference_mode()
    def probe_forward(self) -> str | None:
        """For `/health_generate`. vLLM wants a failure returned, not raised."""
        try:
            self.runner.idle()
            self.synchronize_device()
        except Exception as error:
            logger.exception("The forward probe failed.")
            return repr(error)
        return None

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        check_reload(self.vllm_config, is_checkpoint_format)
        in_place = self._reloader.reload(weights_iterator, weights_path)
        self.runner.launcher.stale_graphs |= not in_place
        self._has_new_weights = True

    def has_incomplete_weight_update(self) -> bool:
        return self._reloader.is_incomplete

    def graph_stats(self) -> dict[str, Any]:
        """For `llm.collective_rpc("graph_stats")`."""
        return self.runner.graph_stats()

    def profile(
        self,
        is_start: bool = True,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
        profiler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        config = self.vllm_config.profiler_config
        if config.profiler is None:
            raise RuntimeError("Profiling is off. Start with --profiler-config.")
        if not is_start:
            if self._profiler:
                self._profiler.stop()
            return
        name = f"{profile_prefix or 'worker'}_rank{self.rank}"
        self._profiler = get_device().profiler(config, name, self.local_rank, profiler_kwargs)
        self._profiler.start(delay_iterations=delay_iterations, max_iterations=max_iterations)

    def get_model(self) -> nn.Module:
        return self.runner.step.target.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def list_loras(self) -> set[int]:
        return set()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Nothing was put to sleep. vLLM still calls this to resume after a refused `discard`."""

    def synchronize_device(self) -> None:
        get_device().synchronize()

    def shutdown(self) -> None:
        ensure_kv_transfer_shutdown()  # before the memory that it registered is freed
        self._connector = None
        if hasattr(self, "runner"):
            self.runner.launcher.drop_graphs()
            self.cache.release()
            get_device().release_graphs()
        destroy_model_parallel()
        destroy_distributed_environment()
