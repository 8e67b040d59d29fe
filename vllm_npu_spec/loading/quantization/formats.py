"""Read what a checkpoint holds, in terms common to both formats, and refuse what cannot run."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import (
    any_pattern_in_repo_files,
    file_or_path_exists,
    get_hf_file_to_dict,
)

from vllm_npu_spec.loading.quantization.names import VISION, canonical

DESCRIPTION = "quant_model_description.json"
ROTATION_FILE = "optional/quarot.safetensors"
MODELSLIM_BITS = {"FLOAT": 0, "W8A8": 8, "W8A8_DYNAMIC": 8, "W8A8_MIX": 8, "W4A8_DYNAMIC": 4}
MODELSLIM_FEATURES = {
    "reduce_quant_type": "quantized communication",
    "group_size": "per-group weight scales",
}
INT8_CACHE_KEYS = ("kv_cache_type", "kv_quant_type", "fa_quant_type")
INT8_INDEXER = re.compile(r"\.(\d+)\.self_attn\.indexer\.quant_type$")
# What serves only an int8 cache. An indexer's two rotations cancel in its scores.
INT8_CACHE_TENSORS = re.compile(
    r"\.(kv_cache_(scale|offset)|fa3?_[qkv]\.(scale|offset)|quant_type|indexer\.[qk]_rot)$"
)
STATIC_VECTORS = ("deq_scale", "quant_bias", "input_scale", "input_offset")  # ModelSlim's
# Tensor names, what they stand for, and whether that matters only if the tensor is int8.
UNSUPPORTED_TENSORS = [
    (r"(head|embed_tokens|eh_proj|mlp\.gate)\.weight$", "an int8 head, embedding or router", True),
    (r"\.experts\.\D", "int8 experts stacked in one tensor", True),
    (r"\.experts\..*\.input_scale$", "experts with static activation scales", False),
    (r"\.weight_scale_second$", "per-group weight scales", False),
    (r"\.div\.mul_scale$", "smoothing that is not fused into the weights", False),
    (r"(head|kv_b_proj|mlp\.gate|\.experts\..*)\.bias$", "a bias on this layer", False),
]


def unsupported(model: str, what: str) -> ValueError:
    return ValueError(
        f"{model} uses {what}, which vllm-npu-spec does not support. Use a float checkpoint, or "
        "W8A8 from compressed-tensors, or W8A8 or W4A8 from ModelSlim (see docs/quantization.md)."
    )


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, int]  # by canonical name: the bits of a quantized weight, or else 0
    rotated: bool  # The hidden states are in another basis than the float model's.
    rotation_file: str | None = None  # holds that rotation
    has_gain: bool = False  # The gain that the rotation took from the last norm is stored too.
    # It was made for a cache with keys in int8, and for one with the indexer's: of all, or of some.
    int8_keys: bool = False
    int8_index: bool = False
    int8_index_layers: frozenset[int] = frozenset()


def _checked(model: str, stored: dict[str, int]) -> dict[str, int]:
    """The text model's tensors, by their canonical names."""
    names = {canonical(name): name for name in stored if not VISION.match(name)}
    for pattern, what, only_int8 in UNSUPPORTED_TENSORS:
        search = re.compile(pattern).search
        for key, name in names.items():
            if (stored[name] or not only_int8) and search(key):
                raise unsupported(model, f"{what} ({name})")
    return {key: stored[name] for key, name in names.items()}


def find_description(model: str, revision: str | None) -> dict[str, Any] | None:
    """ModelSlim's older exporter puts the scheme in the file's name."""
    files = sorted(Path(model).glob("quant_model_description*.json"))
    try:
        if files:
            return json.loads(files[0].read_bytes())
        # For a missing file ModelScope raises an error of its own, which vLLM does not catch.
        if envs.VLLM_USE_MODELSCOPE and not file_or_path_exists(model, DESCRIPTION, revision):
            return None
        return get_hf_file_to_dict(DESCRIPTION, model, revision)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(
            f"The {DESCRIPTION} of {model} is damaged ({error}). Download it again."
        ) from error


def read_modelslim(model: str, revision: str | None) -> Contents:
    description = find_description(model, revision)
    if description is None:
        raise ValueError(
            f"{model} has no {DESCRIPTION}, so ModelSlim did not make it. "
            "Start without --quantization ascend."
        )
    for key, what in MODELSLIM_FEATURES.items():
        if (value := description.get(key)) and value != -1:
            raise unsupported(model, f"{what} ({key} {value})")
    kinds = {
        name: kind
        for name, kind in description.items()
        if "." in name and not INT8_CACHE_TENSORS.search(name) and not VISION.match(name)
    }
    for name, kind in kinds.items():
        if kind not in MODELSLIM_BITS:
            raise unsupported(model, f"the scheme {kind} ({name})")
    if "version" not in description and "W4A8_DYNAMIC" in kinds.values():
        raise unsupported(model, "the older exporter's W4A8, with one weight in each byte")
    if "quarot" in (description.get("metadata") or {}):
        raise unsupported(model, "QuaRot rotations at run time")
    tensors = {
        name: MODELSLIM_BITS[kind] if name.endswith(".weight") else 0
        for name, kind in kinds.items()
        if ".module." not in name  # The older exporter's second copy of a norm.
        # W8A8_MIX can run either way. Dynamic scales are the more accurate, and never clip.
        and not (kind == "W8A8_MIX" and name.endswith(STATIC_VECTORS))
    }
    quarot = (description.get("optional") or {}).get("quarot")
    rotation_file = ((quarot or {}).get("rotation_map") or {}).get("global_rotation")
    # An export made on several cards may lose that entry, or give a path from one rank's folder.
    if rotation_file:
        rotation_file = rotation_file.removeprefix("../")
    elif any_pattern_in_repo_files(model, [Path(ROTATION_FILE).name], revision):
        rotation_file = ROTATION_FILE
    has_gain = bool(description.get("is_rot_used"))
    return Contents(
        _checked(model, tensors),
        rotated=quarot is not None or rotation_file is not None or has_gain,
        rotation_file=rotation_file,
        has_gain=has_gain,
        int8_keys=any(description.get(key) for key in INT8_CACHE_KEYS),
        int8_index=bool(description.get("indexer_quant_type")),
        int8_index_layers=frozenset(
            int(found[1])
            for name, kind in description.items()
            if (found := INT8_INDEXER.search(name)) and kind != "FLOAT"
        ),
    )


def read_compressed_tensors(model: str, revision: str | None, config: dict[str, Any]) -> Contents:
    if config.get("kv_cache_scheme"):
        raise unsupported(model, "KV-cache quantization (kv_cache_scheme)")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(model, f"sparse storage ({sparsity})")
    for group in (config.get("config_groups") or {}).values():
        if fault := _fault_of(group):
            raise unsupported(model, fault)
    transforms = (config.get("transform_config") or {}).get("config_groups") or {}
    for name, transform in transforms.items():
        if any(not use["location"].startswith("weight_") for use in transform["apply"]):
            raise unsupported(model, f"a rotation at run time (the transform {name})")
    # The files show what `targets` and `ignore` came to, also for a router or an MTP module,
    # which the exporter never saw as linear layers and so lists in neither.
    # vLLM would ask Hugging Face for the headers of ModelScope's files.
    fetched = maybe_download_from_modelscope(model, revision, allow_patterns="*.safetensors")
    headers = get_safetensors_params_metadata(fetched or model, revision=revision)
    tensors = {
        name: 8 if header["dtype"] == "I8" and not name.endswith("_zero_point") else 0
        for name, header in headers.items()
        if name != "__metadata__"  # A file's own notes share the header with its tensors.
    }
    if not any(tensors.values()):
        raise ValueError(
            f"{model} has no int8 weights in safetensors files. Download it again, or export it "
            "with save_compressed=True."
        )
    return Contents(_checked(model, tensors), rotated=bool(transforms))


def _fault_of(group: dict[str, Any]) -> str | None:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights or group.get("output_activations"):
        return f"attention or output quantization (of {group.get('targets')})"
    sides = weights, inputs or {"num_bits": 16}
    scheme = "W{}A{}".format(*(side.get("num_bits", 8) for side in sides))
    if any(side.get("type", "int") != "int" for side in sides):
        return f"the floating-point scheme {scheme} (fp{weights.get('num_bits', 8)})"
    if not inputs or scheme != "W8A8":
        return f"the scheme {scheme}"
    if weights.get("strategy") not in ("channel", "tensor"):
        return f"per-{weights.get('strategy')} weight scales"
    if not weights.get("symmetric", True):
        return "asymmetric weights"
    timing, strategy = ("dynamic", "token") if inputs.get("dynamic") else ("static", "tensor")
    if inputs.get("strategy") != strategy:
        return f"{timing} per-{inputs.get('strategy')} activation scales"
    if inputs.get("dynamic") and not inputs.get("symmetric", True):
        return "asymmetric dynamic activations"
    return None
