"""Fill in and check an engine's config. vLLM calls both again on each copy that it makes."""

from vllm.config import VllmConfig

from vllm_npu_spec.adapter.callers import max_num_seqs_is_default
from vllm_npu_spec.adapter.connectors.configure import configure_connector
from vllm_npu_spec.adapter.deciding import decide
from vllm_npu_spec.adapter.graph_sizes import configure_graphs
from vllm_npu_spec.adapter.hidden_states import configure_extraction
from vllm_npu_spec.adapter.recurrent import configure_recurrent
from vllm_npu_spec.adapter.refusals.features import check_features
from vllm_npu_spec.adapter.refusals.speculation import check_drafter, check_speculation
from vllm_npu_spec.adapter.scheduler import configure_scheduler
from vllm_npu_spec.adapter.settings import check_settings
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.loading.quantization.configure import configure_quantization
from vllm_npu_spec.models.checks import check_target
from vllm_npu_spec.models.registry import family_of
from vllm_npu_spec.models.towers import configure_media
from vllm_npu_spec.spec_decode.fitting import fit_drafter


def set_defaults(config: VllmConfig, device: Device) -> None:
    """Before vLLM fills in its own."""
    fit_drafter(config)  # first, as it may restore max_model_len
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = device.block_size
    configure_media(config)
    family = family_of(config.model_config)
    family.configure(config)
    if state_bytes := family.state_bytes(config):
        configure_recurrent(config, state_bytes)
    configure_scheduler(config)
    configure_graphs(config, device)
    configure_extraction(config)
    configure_connector(config, device)


def check_and_decide(config: VllmConfig, device: Device) -> None:
    """After vLLM has filled in its own."""
    check_settings(config)
    check_features(config, device)
    check_speculation(config, device)
    check_target(config, device)
    check_drafter(config, device)
    configure_quantization(config)
    decide(config, device)
    max_num_seqs_is_default.set(False)  # A copy of the config keeps the number that it has.
