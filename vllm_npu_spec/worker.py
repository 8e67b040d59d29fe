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
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_npu_spec.adapter.cache_groups import layer_configs
from vllm_npu_spec.adapter.connectors.transfers import connect
from vllm_npu_spec.adapter.refusals.calls import REFUSED_METHODS, refuse
from vllm_npu_spec.adapter.registration import register_with_vllm
from vllm_npu_spec.adapter.routed_experts import RoutedExperts
from vllm_npu_spec.adapter.steps import ASLEEP, Steps
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.log import logger
from vllm_npu_spec.lora.library import Library
from vllm_npu_spec.runner import assembly, memory
from vllm_npu_spec.runner.runner import Runner
from vllm_npu_spec.training import calls as training
from vllm_npu_spec.training.staging import can_stage_drafter


class Worker(WorkerBase):
    runner: Runner
    model_runner: training.Training
    _profiler: Any = None

    # vLLM's base class has this, and raises without a reason.
    extend_kv_cache = staticmethod(partial(refuse, "extend_kv_cache"))

    def __getattr__(self, name: str) -> Any:
        """These are not methods, so that a user's `--worker-extension-cls` may define them."""
        if name in training.METHODS:
            return getattr(self.model_runner, name)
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
        self.cache, self.runner = step.cache, Runner(get_device(), self.vllm_config, step)
        self.model_runner = training.Training(self.runner.launcher, models)
        self._steps = Steps(self.runner, self.model_runner)
        # Hosts finish loading minutes apart, and the cards' first collective would time out.
        get_world_group().barrier()

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return layer_configs(self.cache, self.parallel_config.decode_context_parallel_size)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """Nominal: the scheduler sees only block ids, and `Cache` lays out the memory."""
        return ["LBNHC"]

    @torch.inference_mode()
    def determine_available_memory(self) -> int:
        return memory.kv_cache_bytes(self.runner.launcher, self.runner.requests.pictures)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        device, transfers = get_device(), self.kv_transfer_config is not None
        spare = Decisions.of(self.vllm_config).spare_blocks
        alignment = device.transfer_alignment if transfers else 1
        allocate = partial(self.cache.allocate, kv_cache_config.num_blocks, spare, alignment)
        allocate()
        self.model_runner.sleeper.allocate_pages = allocate
        if self.vllm_config.aux_output_config.enabled:
            target = self.runner.step.target.model
            self._steps.routed_experts = RoutedExperts(self.vllm_config, target, kv_cache_config)
        if transfers:
            proposer = self.runner.step.proposer
            drafter_caches = proposer is not None and proposer.model is not None
            self._steps.connector = connect(
                self.vllm_config, self.cache, kv_cache_config, drafter_caches
            )

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        """By pipeline rank and tensor rank."""
        connector = self._steps.connector
        metadata = connector and connector.kv_connector.get_handshake_metadata()
        return {(0, get_tp_group().rank_in_group): metadata} if metadata else None

    def next_kv_transfer_poll_time(self) -> float | None:
        return self._steps.connector.next_poll_time() if self._steps.connector else None

    def poll_kv_transfers(self) -> None:
        if self._steps.connector:
            self._steps.connector.poll()

    @torch.inference_mode()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.runner.launcher.capture_all()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | None:
        if self._profiler:
            self._profiler.step()
        return self._steps.take(scheduler_output)

    @torch.inference_mode()
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | None:
        return self._steps.launch(grammar_output)

    @torch.inference_mode()
    def take_draft_token_ids(self) -> DraftTokenIds | None:
        if not self.speculative_config:
            return None
        running = self.runner.requests
        scheduled = {name: running[name] for name in self._steps.scheduled if name in running}
        drafts = self.runner.grammars.show_drafts(scheduled)
        return DraftTokenIds(list(drafts), list(drafts.values()))

    @torch.inference_mode()
    def execute_dummy_batch(self) -> None:
        self._steps.idle()

    @torch.inference_mode()
    def probe_forward(self) -> str | None:
        """For `/health_generate`. vLLM wants a failure returned, not raised."""
        if self.model_runner.sleeper.asleep:
            return ASLEEP
        if reason := self.runner.launcher.unfitness():
            return reason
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
        if not is_checkpoint_format:
            raise ValueError(
                "vllm-npu-spec packs weights itself. Give them as a checkpoint has them."
            )
        self.model_runner.updates.reload(weights_iterator, weights_path)

    def has_incomplete_weight_update(self) -> bool:
        return bool(self.runner.launcher.unfitness())

    def supports_draft_weight_updates(self) -> bool:
        return can_stage_drafter(self.vllm_config)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self.model_runner.wake_up(tags)

    def flush_aux_output(self, metadata: Any) -> None:
        if self._steps.routed_experts:
            self._steps.routed_experts.begin_step(metadata)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return self._adapters().add(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters().remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._adapters().pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._adapters().ids() if self.lora_config else set()

    def _adapters(self) -> Library:
        if self.runner.requests.adapters is None:
            raise ValueError("LoRA is off. Start with --enable-lora.")
        return self.runner.requests.adapters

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
        return self.model_runner.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def reset_encoder_cache(self) -> None:
        if pictures := self.runner.requests.pictures:
            pictures.cache.reset_encoder_cache()

    def synchronize_device(self) -> None:
        get_device().synchronize()

    def shutdown(self) -> None:
        ensure_kv_transfer_shutdown()  # before the memory that it registered is freed
        if hasattr(self, "_steps"):
            self._steps.connector = None
            if self._steps.routed_experts:
                self._steps.routed_experts.connector.close()
            self.runner.launcher.drop_graphs()
            self.cache.release()
            get_device().release_graphs()
        destroy_model_parallel()
        destroy_distributed_environment()
