"""Read an adapter as PEFT wrote it, and cut this rank's share."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.lora.slots import Adapter, Place, Slots, local_sizes
from vllm_npu_spec.models.registry import family_of

UNSERVED = {
    "the routed experts or their router": r"\.(experts|gate|router)\.",
    "the embedding or the output layer": r"embed_tokens|lm_head",
    "the vision tower": r"visual\.|vision_|projector|connector",
}


def read_adapter(
    request: LoRARequest, config: VllmConfig, target: VllmModule, slots: Slots
) -> Adapter:
    settings, tensors = _contents(request)
    settings.validate_legal(config.lora_config)
    for what, pattern in UNSERVED.items():
        if name := next((name for name in tensors if re.search(pattern, name)), None):
            raise ValueError(
                f"vllm-npu-spec does not adapt {what} ({name}). Merge the adapter into the "
                "checkpoint, or train one on attention and dense MLP layers."
            )
    tensors = dict(family_of(config.model_config).as_stored(tensors.items()))
    mapper = getattr(target, "hf_to_vllm_mapper", None)
    model = LoRAModel.from_lora_tensors(
        1,
        tensors,
        settings,
        "cpu",
        torch.float32,
        weights_mapper=mapper and mapper.get_rename_mapper(),
    )
    if not model.loras:
        raise ValueError("It has no tensors. Save it again.")
    adapter = {}
    for name, lora in model.loras.items():
        if (place := slots.places.get(name)) is None:
            raise ValueError(
                f"It adapts {name}, which the model lacks or --lora-target-modules leaves out."
            )
        down, up, (inputs, outputs) = lora.lora_a, lora.lora_b, _stored_sizes(place)
        if (
            down is None
            or up is None
            or (*down.shape, *up.shape) != (lora.rank, inputs, outputs, lora.rank)
        ):
            raise ValueError(
                f"Its {name} does not have a rank of {lora.rank}, {inputs} inputs and {outputs} "
                "outputs. Use an adapter that was trained on this model."
            )
        pair = _share(place, down, up * lora.scaling)
        down, up = (x.to(config.model_config.dtype) for x in pair)
        adapter[name] = down, up
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ValueError(f"Its {name} has values that are not finite in {down.dtype}.")
    return adapter


def _contents(request: Any) -> tuple[PEFTHelper, dict[str, Tensor]]:
    if tensors := getattr(request, "lora_tensors", None):  # as verl sends one
        return PEFTHelper.from_dict(request.peft_config), tensors
    folder = Path(get_adapter_absolute_path(request.lora_path))
    settings = PEFTHelper.from_local_dir(str(folder), None)
    file, older = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    if older.exists() and not file.exists():
        return settings, torch.load(older, "cpu", weights_only=True)
    return settings, load_file(file)


def _stored_sizes(place: Place) -> tuple[int, int]:
    """Of the checkpoint's module: its inputs and outputs."""
    layer, shard = place.layer, place.shard
    sizes: dict[int | str, int] = dict(
        enumerate(getattr(layer, "output_sizes", [layer.output_size]))
    )
    if isinstance(layer, QKVParallelLinear):  # Its own sizes count a KV head on each rank.
        heads, kv_heads = layer.total_num_heads, layer.total_num_kv_heads
        widths = heads * layer.head_size, kv_heads * layer.head_size, kv_heads * layer.v_head_size
        sizes = dict(zip("qkv", widths, strict=True))
    shards = sizes if shard is None else shard if isinstance(shard, tuple) else [shard]
    return layer.input_size, sum(sizes[each] for each in shards)


def _share(place: Place, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """B is cut as the layer's weight is, with zeros for the other parts of a fused layer."""
    layer = place.layer
    if isinstance(layer, RowParallelLinear):
        return down.chunk(layer.tp_size, 1)[layer.tp_rank].contiguous(), up
    own = nn.Parameter(up.new_zeros(local_sizes(layer)[1], len(down)), requires_grad=False)
    vars(own)["output_dim"] = 0
    layer.weight_loader(own, up, *([] if place.shard is None else [place.shard]))
    return down.clone(), own.data
