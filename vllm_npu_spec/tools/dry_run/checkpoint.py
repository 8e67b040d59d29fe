"""Stand-ins for the model folders: cut in depth, and with a ModelSlim description if need be."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from pydantic import ValidationError
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from vllm_npu_spec.tools.dry_run.options import UsageError

_DESCRIPTION = "quant_model_description.json"
_FOR_PICTURES = (
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json"),
)
_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
_BLOCK_LAYERS = "aux_hidden_state_layer_ids"  # speculators' name, for DFlash and DSpark
_STATIC = ("weight", "deq_scale", "quant_bias", "input_scale", "input_offset")
_DYNAMIC = ("weight", "weight_scale", "weight_offset")
_DELTA_NET = ("in_proj_qkv", "in_proj_z", "out_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
DERIVED = (
    "The folder has no quant_model_description.json, so ModelSlim's usual W8A8 mix is assumed: "
    "static scales in attention, dynamic ones in MLPs and experts, and floats for kv_b_proj, "
    "routers, embeddings and heads."
)
FOUR_BITS = "The folder's name says W4A8, so the routed experts' weights are taken to have 4 bits."


def folder_of(model: str) -> str:
    """A local folder, or the cached one of a name on the hub. No weights are fetched."""
    if Path(model).is_dir():
        return model
    try:
        if folder := maybe_download_from_modelscope(model, allow_patterns="*.json"):
            return folder
        config = hf_hub_download(model, "config.json")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{model} must be a local folder, or a name on the hub, with a config.json. "
            f"{first_sentence(error)}"
        ) from None
    sees = "vision_config" in read_config(str(Path(config).parent))
    for name in (_DESCRIPTION, *_FOR_PICTURES * sees):
        with suppress(OSError):
            hf_hub_download(model, name)
    return str(Path(config).parent)


def first_sentence(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return error.errors()[0]["msg"].removeprefix("Value error, ")
    return str(error).strip().partition("\n")[0]


def read_config(folder: str) -> dict:
    try:
        return json.loads(Path(folder, "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{folder} must be a folder with a config.json ({error}).") from None


def _mirror(source: str, target: Path, files: dict[str, dict]) -> str:
    target.mkdir()
    for name, content in files.items():
        (target / name).write_text(json.dumps(content))
    for file in Path(source).resolve().iterdir():
        if file.name not in files:
            (target / file.name).symlink_to(file)
    return str(target)


def prepare_target(
    source: str, target: Path, layers: int | None, modelslim: bool
) -> tuple[str, list[str]]:
    """Returns the folder to serve, and notes for the report."""
    name, source = Path(source).resolve().name, folder_of(source)
    config, notes = read_config(source), []
    text = config.get("text_config") or config
    files, depth = {"config.json": config}, text.get("num_hidden_layers", 0)
    found = sorted(Path(source).glob("quant_model_description*.json"))
    if layers and layers < depth:
        notes.append(f"The target is cut to the first {layers} of its {depth} layers.")
        text["num_hidden_layers"] = layers
        for key in ("layer_types", "mlp_layer_types", "indexer_types", "attn_type_list"):
            if text.get(key):
                del text[key][layers:]
        for file in found:
            files[file.name] = _cut(json.loads(file.read_text()), layers, depth)
    if modelslim and not found:
        four_bits = "w4a8" in name.lower()
        notes += [DERIVED, FOUR_BITS] if four_bits else [DERIVED]
        files[_DESCRIPTION] = {"version": "1.0.0"} | {
            f"{module}.{tensor}": kind
            for module, kind in _usual_mix(text, "W4A8_DYNAMIC" if four_bits else "W8A8_DYNAMIC")
            for tensor in (_STATIC if kind == "W8A8" else _DYNAMIC)
        }
    return _mirror(source, target, files), notes


def prepare_drafter(source: str, target: Path, layers: int | None) -> str:
    """A head of a cut target reads the first layers, since its own may be gone."""
    config = read_config(source := folder_of(source))
    nested = config.get("eagle_config") or {}
    if layers and re.search("eagle3|draft_vocab_size|target_layer_ids", json.dumps(config), re.I):
        key = _BLOCK_LAYERS if _BLOCK_LAYERS in config else _AUX_LAYERS
        outputs = config.get("dflash_config", config).get("target_layer_ids")
        count = len(config.get(key) or nested.pop(key, None) or outputs or range(3))
        if layers < count:
            raise UsageError(f"The head reads {count} layers. Raise --layers to at least {count}.")
        # A block head reads layers' outputs. So does any other, if enough layers are left.
        first = int(bool(outputs) or key == _BLOCK_LAYERS or layers > count)
        config[key] = list(range(first, first + count))
    return _mirror(source, target, {"config.json": config})


def _cut(description: dict, layers: int, depth: int) -> dict:
    """An MTP module is numbered after the last layer, so it moves up."""
    kept = {}
    for name, kind in description.items():
        match = re.match(r"((?:(?:language_)?model\.)+layers\.)(\d+)(\..*)", name)
        if not match or int(match[2]) < layers:
            kept[name] = kind
        elif int(match[2]) >= depth:
            kept[f"{match[1]}{int(match[2]) - depth + layers}{match[3]}"] = kind
    return kept


def _usual_mix(config: dict, routed: str) -> Iterator[tuple[str, str]]:
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    if config.get("kv_lora_rank"):
        queries = ["q_a_proj", "q_b_proj"] if config.get("q_lora_rank") else ["q_proj"]
        attention = [*queries, "kv_a_proj_with_mqa", "o_proj", "indexer.wq_b"]
    counts = ("n_routed_experts", "num_experts", "num_local_experts")
    experts = max(config.get(key) or 0 for key in counts)
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        prefix = f"model.layers.{layer}"
        yield from ((f"{prefix}.self_attn.{name}", "W8A8") for name in attention)
        yield from ((f"{prefix}.linear_attn.{name}", "W8A8_DYNAMIC") for name in _DELTA_NET)
        # Names that a layer does not have are never looked up, so each gets both kinds of MLP.
        mlps = dict.fromkeys(["mlp", "mlp.shared_experts"], "W8A8_DYNAMIC")
        mlps |= {f"mlp.experts.{i}": routed for i in range(experts)}
        yield from ((f"{prefix}.{mlp}.{name}", mlps[mlp]) for mlp in mlps for name in _MLP)
