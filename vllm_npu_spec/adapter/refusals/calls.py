"""What vLLM can ask of a running worker and the plugin lacks, by method and by HTTP route."""

from argparse import Namespace
from collections.abc import Mapping
from typing import NoReturn

REFUSED_METHODS = {
    "checkpoint_prepare": "process checkpoints",
    "checkpoint_restore": "process checkpoints",
    "save_sharded_state": "saving its weights",
    "save_tensorized_model": "saving its weights",
    "extend_kv_cache": "an extensible KV cache",
    "set_kv_cache_reclaimable": "an extensible KV cache",
    "get_encoder_timing_stats": "timing the encoder",
    "elastic_ep_execute": "elastic expert parallelism",
    "handle_ft_command": "fault tolerance",
}
SLEEP_ROUTES = ("/sleep", "/release_kv_cache_memory")
WEIGHT_ROUTES = (
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/update_weights"),
    *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
)


def refuse(method: str, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(_message(REFUSED_METHODS[method], method))


def _message(feature: str, asked: str) -> str:
    return f"vllm-npu-spec does not support {feature} ({asked}). Do without it."


def route_refusal(path: str, query: Mapping[str, str], args: Namespace) -> str | None:
    """For the API server to answer before the engine is asked, as a worker's refusal is too late.

    vLLM pauses its scheduler before it tells a worker to sleep.
    """
    if path.startswith("/checkpoint"):
        return _message("process checkpoints", path)
    if path in SLEEP_ROUTES and args.kv_transfer_config and query.get("level") != "0":
        return _message("sleep beside a KV connector", path)
    if path in WEIGHT_ROUTES and not (args.weight_transfer_config or args.worker_extension_cls):
        return "Weight transfer is off. Start with --weight-transfer-config."
    return None
