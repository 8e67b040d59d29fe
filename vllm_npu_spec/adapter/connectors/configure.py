"""Accept or refuse `--kv-transfer-config`, and point it at the plugin's subclass."""

from importlib.util import find_spec

from vllm.config import KVTransferConfig, VllmConfig
from vllm.utils import random_uuid

from vllm_npu_spec.devices.interface import Device

# Each connector's transport: the name of its package, of its extra, and of its module here.
TRANSPORTS = {"NixlConnector": "nixl", "MooncakeConnector": "mooncake"}
# The default of each, and the only one that moves whole requests at the decoder's call.
TRANSFER_MODES = {"NixlConnector": "pull", "MooncakeConnector": "request"}
VLLM_ASCEND_NAMES = ("MooncakeConnectorV1", "MooncakeHybridConnector", "MooncakeLayerwiseConnector")
FIRST_PORT = "first_bootstrap_port"  # in the extra config: each engine has a server of its own


def configure_connector(config: VllmConfig, device: Device) -> None:
    if (transfer := config.kv_transfer_config) is None:
        return
    if transfer.kv_connector == "NixlPullConnector":
        transfer.kv_connector = "NixlConnector"
    if transfer.kv_connector in VLLM_ASCEND_NAMES and "MooncakeConnector" in device.connectors:
        _take_vllm_ascends_line(config)
    _check_name(transfer, device)
    _check_options(transfer, device)
    _check_context_parallelism(config)
    name, transport = transfer.kv_connector, TRANSPORTS[transfer.kv_connector]
    if find_spec(transport) is None:
        raise ValueError(
            f"{name} needs the package {transport}. Install vllm-npu-spec[{transport}]."
        )
    transfer.kv_connector_module_path = f"{__package__}.{transport}"
    transfer.kv_connector_extra_config = (
        device.connectors[name] | transfer.kv_connector_extra_config
    )


def _take_vllm_ascends_line(config: VllmConfig) -> None:
    transfer = config.kv_transfer_config
    extra = transfer.kv_connector_extra_config
    sizes = [extra.get(side) for side in ("prefill", "decode")]
    prefill, decode = (each.get("tp_size") if isinstance(each, dict) else None for each in sizes)
    if isinstance(prefill, int) and isinstance(decode, int) and (decode < 1 or prefill % decode):
        raise ValueError(
            f"The tp_size of decode, {decode}, does not divide that of prefill, {prefill}. Change "
            "one of them, in --kv-transfer-config and in --tensor-parallel-size."
        )
    transfer.kv_connector, transfer.kv_connector_module_path = "MooncakeConnector", None
    # Its lines give short ids such as "0", and a decoder remembers an id's address.
    transfer.engine_id = f"{transfer.engine_id}-{random_uuid()}"
    # Its proxy passes on one offer for a call, so any others wait for their lease to end.
    own = {"kv_lease_duration": 30, FIRST_PORT: int(transfer.kv_port)}
    transfer.kv_connector_extra_config = own | extra


def _check_name(transfer: KVTransferConfig, device: Device) -> None:
    name, module = transfer.kv_connector, transfer.kv_connector_module_path
    if name in device.connectors and module in (None, f"{__package__}.{TRANSPORTS[name]}"):
        return
    if name in (*TRANSPORTS, *VLLM_ASCEND_NAMES) and not module:
        reason = f"it does not serve the {device.name} device"
    else:
        reason = (
            "a connector must move whole blocks between steps, as a graph replay calls no "
            f"per-layer hook, and only {' and '.join(TRANSPORTS)} are known to"
        )
    named = f"{module}.{name}" if module else name
    role = transfer.kv_role or "kv_producer"
    line = f'{{"kv_connector": "{next(iter(device.connectors))}", "kv_role": "{role}"}}'
    raise ValueError(
        f"vllm-npu-spec does not support the KV connector {named}: {reason}. Start this server "
        f"with --kv-transfer-config '{line}', and its peers with the same connector."
    )


def _check_options(transfer: KVTransferConfig, device: Device) -> None:
    extra = transfer.kv_connector_extra_config
    staged = transfer.kv_buffer_device == "cpu" != device.binding.device_type
    mode = TRANSFER_MODES[transfer.kv_connector]
    options = {
        "transfer_mode": extra.get("transfer_mode", mode) != mode,
        "enable_kv_checksum": transfer.enable_kv_checksum,
        "bidirectional_kv_xfer": extra.get("bidirectional_kv_xfer"),
        "custom_mem_pool": extra.get("custom_mem_pool"),
        "enable_permute_local_kv": transfer.enable_permute_local_kv,
        "kv_buffer_device": staged,
    }
    for option, is_set in options.items():
        if is_set:
            raise ValueError(
                f"vllm-npu-spec does not support this {option}. Remove it from "
                "--kv-transfer-config."
            )


def _check_context_parallelism(config: VllmConfig) -> None:
    """vLLM refuses a GQA target under these flags, but does not look at the drafter."""
    spec, model = config.speculative_config, config.model_config
    if (
        config.kv_transfer_config.kv_connector == "NixlConnector"
        and config.parallel_config.decode_context_parallel_size > 1
        and spec
        and model.use_mla
        and not spec.draft_model_config.use_mla
    ):
        raise ValueError(
            "Under decode context parallelism NixlConnector moves only MLA's cache, and the "
            f"drafter {spec.model} has GQA. Remove --decode-context-parallel-size, or draft with "
            "an MLA head, such as the model's MTP module."
        )
