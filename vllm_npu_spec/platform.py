"""What vLLM asks of a platform. vLLM imports this file early, so the rest is imported late."""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_npu_spec.adapter.callers import hook_caller, max_num_seqs_is_default
from vllm_npu_spec.adapter.registration import register_with_vllm
from vllm_npu_spec.adapter.server.startup import note_failures, prepare_server
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.devices.selection import VARIABLE, check_requested, check_torch_npu

if TYPE_CHECKING:
    from vllm.config import VllmConfig

note_failures()
check_torch_npu()
_device = get_device()


class NpuSpecPlatform(Platform):
    _enum = PlatformEnum.OOT  # on CUDA too: as a CUDA platform, layers would need compiled ops
    device_name = device_type = _device.binding.device_type
    dispatch_key = _device.binding.dispatch_key
    dist_backend = _device.binding.dist_backend
    device_control_env_var = _device.visible_devices_variable
    ray_device_key = _device.ray_resource
    # Ray must not hide the other devices from a worker: collectives need to see them.
    ray_noset_device_env_vars = [f"RAY_EXPERIMENTAL_NOSET_{device_control_env_var}"]  # noqa: RUF012
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return list(_device.auto_dtypes)

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is not None:  # The command line is being built; `--help` needs none of the rest.
            prepare_server(parser)
            return
        from vllm_npu_spec.adapter.refusals.features import check_vllm_version

        args = hook_caller()
        max_num_seqs_is_default.set(getattr(args, "max_num_seqs", 0) is None)
        # vllm-ascend's launcher numbers a lone rank too, which vLLM has come to refuse.
        if getattr(args, "data_parallel_rank", None) == 0 and args.data_parallel_size == 1:
            args.data_parallel_rank = None
        check_requested()
        check_vllm_version()
        _device.load()
        # Neither a device's runtime nor OpenMP survives a fork.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        register_with_vllm()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_npu_spec.adapter.configure import set_defaults

        if vllm_config.model_config is not None:
            set_defaults(vllm_config, _device)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_npu_spec.adapter.configure import check_and_decide

        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_npu_spec.worker.Worker"
        if vllm_config.model_config is not None:
            check_and_decide(vllm_config, _device)

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from vllm_npu_spec.loading.quantization.configure import check_method

        check_method(quant)

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        """vLLM would take our variable, and vllm-ascend's, for misspelt ones of its own."""
        names = [name for name in os.environ if name == VARIABLE or name.startswith("VLLM_ASCEND_")]
        hidden = {name: os.environ.pop(name) for name in names}
        try:
            super().validate_environ(hard_fail)
        finally:
            os.environ.update(hidden)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm_npu_spec.adapter.refusals.media import check_prompt
        from vllm_npu_spec.adapter.refusals.requests import check_request

        config = hook_caller().vllm_config  # A process may hold several engines.
        check_prompt(processed_inputs, config)
        check_request(params, config)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The device has set it already."""

    @classmethod
    def import_kernels(cls) -> None:
        """The plugin uses none of vLLM's compiled operators."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "vllm_npu_spec.layers.attention.gqa.GqaBackend"

    @classmethod
    def get_vit_attn_backend(cls, head_size: int, dtype: torch.dtype, backend: Any = None) -> Any:
        """Nominal: the plugin's own layer attends."""
        return super().get_vit_attn_backend(head_size, dtype)

    @classmethod
    def current_device(cls) -> torch.device:
        """For a model that is being built, which may be on the host."""
        return torch.get_default_device()

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_npu_spec.layers.communicator.Communicator"

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: "VllmConfig") -> str:
        return "vllm_npu_spec.adapter.cache_groups.GroupForEachLayer"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        """To vLLM's own code, which would open the device in the front end to pin memory."""
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return _device.name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        """vLLM picks its default batch limits by this, in the front end."""
        return _device.total_memory(cls.device_id_to_physical_device_id(device_id))

    @classmethod
    def set_device(cls, device: torch.device | int) -> None:
        """For vLLM's other threads in a worker, which has only one device."""
        if (index := _device.torch_device.index) is not None:
            _device.open(index)

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """None, or NIXL would confine a CPU worker to one core of each node."""
        return []

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """The sampler's randomness is a hash, with no generator to seed."""
