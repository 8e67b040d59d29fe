"""What vLLM can ask of a running worker and the plugin lacks, by method and by HTTP route."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any, NoReturn

SLEEP, WEIGHTS, LORA = "sleep mode", "weight transfer from a trainer", "LoRA"
FIXES = {
    SLEEP: "Stop the server to free its memory. Sleep level 0 pauses it, and wake_up resumes it.",
    WEIGHTS: "Save the checkpoint, and call reload_weights with its weights_path.",
    LORA: "Merge the adapter into the checkpoint, and serve that.",
}
REFUSED_METHODS = {
    "sleep": SLEEP,
    "discard": SLEEP,
    "checkpoint_prepare": "process checkpoints",
    "checkpoint_restore": "process checkpoints",
    "init_weight_transfer_engine": WEIGHTS,
    "shutdown_weight_transfer_engine": WEIGHTS,
    "start_weight_update": WEIGHTS,
    "start_draft_weight_update": WEIGHTS,
    "update_weights": WEIGHTS,
    "finish_weight_update": WEIGHTS,
    "reset_weights": WEIGHTS,
    "compute_weight_checksums": "weight checksums",
    "save_sharded_state": "saving its weights",
    "save_tensorized_model": "saving its weights",
    "add_lora": LORA,
    "remove_lora": LORA,
    "pin_lora": LORA,
    "extend_kv_cache": "an extensible KV cache",
    "set_kv_cache_reclaimable": "an extensible KV cache",
    "get_encoder_timing_stats": "multimodal models",
    "elastic_ep_execute": "elastic expert parallelism",
    "handle_ft_command": "fault tolerance",
}
REFUSED_ROUTES = {
    "/sleep": SLEEP,
    "/release_kv_cache_memory": SLEEP,
    "/init_weight_transfer_engine": WEIGHTS,
    "/shutdown_weight_transfer_engine": WEIGHTS,
    "/start_weight_update": WEIGHTS,
    "/start_draft_weight_update": WEIGHTS,
    "/update_weights": WEIGHTS,
    "/finish_weight_update": WEIGHTS,
    "/weight_checker": WEIGHTS,
    "/v1/load_lora_adapter": LORA,
}


def _message(feature: str, asked: str) -> str:
    fix = FIXES.get(feature, "Do without it.")
    return f"vllm-npu-spec does not support {feature} ({asked}). {fix}"


def refuse(method: str, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(_message(REFUSED_METHODS[method], method))


def check_reload(config: Any, is_checkpoint_format: bool) -> None:
    if not is_checkpoint_format:
        raise ValueError("vllm-npu-spec packs weights itself. Give them as a checkpoint has them.")
    if config.kv_transfer_config:
        raise ValueError(
            "vllm-npu-spec cannot reload weights beside a KV connector, whose peers would send "
            "blocks of the old ones. Restart both sides on the new checkpoint."
        )


def route_refusal(path: str, query: Mapping[str, str], args: Namespace) -> str | None:
    """For the API server to answer before the engine is asked, as a worker's refusal is too late.

    vLLM pauses its scheduler before it tells a worker to sleep.
    """
    feature = REFUSED_ROUTES.get(path)
    if feature is None or (path == "/sleep" and query.get("level") == "0"):
        return None
    if feature == WEIGHTS and args.worker_extension_cls:  # The user's extension may serve it.
        return None
    return _message(feature, path)
