"""Make vLLM read a head's config as the head's training code did."""

from typing import Any

from vllm.config import ModelConfig, SpeculativeConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

DFLASH2_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
# The keys that vLLM looks for only inside `dflash_config`.
NESTED_KEYS = (
    "causal",
    "use_swa",
    "swa_window_size",
    "layer_ids",
    "input_embedding_scale",
    *DFLASH2_SIZES,
)


def saved_config(head: ModelConfig) -> dict[str, Any]:
    """Its config.json, without vLLM's changes."""
    return get_hf_file_to_dict("config.json", head.model, head.revision) or {}


def is_from_speculators(head: ModelConfig) -> bool:
    return "speculators_model_type" in saved_config(head)


def restore_architecture(spec: SpeculativeConfig) -> None:
    """A DeepSpec head keeps its target's model type. By Qwen3.5's, vLLM takes it for another."""
    head, saved = spec.draft_model_config, saved_config(spec.draft_model_config)
    if (
        saved.get("architectures") == ["Qwen3DSparkModel"]
        and head.architecture == "DSparkDraftModel"
    ):
        head.hf_config.update({"architectures": saved["architectures"], "model_type": "qwen3"})
        head.quantization = (saved.get("quantization_config") or {}).get("quant_method")
        spec.update_arch_()


def merge_block_keys(head: ModelConfig) -> None:
    """A block head's key may be inside `dflash_config` or beside it. The one inside wins."""
    config = head.hf_config
    nested = getattr(config, "dflash_config", None) or {}
    config.update({key: value for key, value in nested.items() if value is not None})
    beside = {key: getattr(config, key, None) for key in NESTED_KEYS}
    config.dflash_config = nested | {key: x for key, x in beside.items() if x is not None}


def use_trained_rope(spec: SpeculativeConfig) -> None:
    """Trainers copy the target's rope settings into a head, but do not apply them all."""
    head = spec.draft_model_config
    rope = getattr(head.hf_config, "rope_parameters", None) or {}
    # For text, the three axes of multimodal rope have the same position, which is plain rope.
    for key in ("mrope_section", "mrope_interleaved"):
        rope.pop(key, None)
    # Every trainer rotates all channels, but for two cases: proportional rope is defined by the
    # factor, and speculators' Eagle3 follows transformers, which applies it to any scaled rope.
    kind = rope.get("rope_type", "default")
    follows_scaled = kind != "default" and spec.method == "eagle3" and is_from_speculators(head)
    if "partial_rotary_factor" in rope and kind != "proportional" and not follows_scaled:
        rope["partial_rotary_factor"] = 1.0
