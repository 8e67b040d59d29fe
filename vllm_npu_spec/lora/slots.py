"""The adapters on the device, each in a fixed slot, and the slot of each request's row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import sequence_parallel_chunk_impl

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.layers.attention.mla import LatentAttention
from vllm_npu_spec.layers.low_rank import AdaptedMethod, LowRank
from vllm_npu_spec.state.rows import Rows

# vLLM's fused layers: the checkpoint's name of each part, and its shard id in the layer's loader.
FUSED: dict[str, dict[str, Any]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
    "fused_qkv_a_proj": {"q_a_proj": 0, "kv_a_proj_with_mqa": 1},
    "wk_weights_proj": {"wk": 0, "weights_proj": 1},
    "in_proj_qkvz": {"in_proj_qkv": (0, 1, 2), "in_proj_z": 3},
    "in_proj_ba": {"in_proj_b": 0, "in_proj_a": 1},
}
ROUTERS = ("gate", "router")
NO_ADAPTER = -1


class Place(NamedTuple):
    """Where a module of the checkpoint is."""

    layer: VllmModule
    part: int
    shard: Any


Adapter = dict[str, tuple[Tensor, Tensor]]  # this rank's A and scaled B, by a name of `places`


class Slots:
    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        """Once the target is packed."""
        lora, device, dtype = config.lora_config, rows.device, config.model_config.dtype
        self.count, self.rank = lora.max_loras, lora.max_lora_rank
        self.of_row = device.zeros((rows.padding + 1,), torch.int32).fill_(NO_ADAPTER)
        self._of_column = torch.arange(self.count * self.rank, device=device.torch_device)
        self._of_column = (self._of_column // self.rank).int()
        self.places: dict[str, Place] = {}
        self._layers: dict[VllmModule, LowRank] = {}
        absorbed = {
            x.parts.kv_b_proj: x for x in target.modules() if isinstance(x, LatentAttention)
        }
        for name, layer in target.named_modules(remove_duplicate=False):
            if not (
                isinstance(layer, LinearBase) and (hasattr(layer, "packed") or layer in absorbed)
            ):
                continue
            if not (places := dict(_places(name, layer, lora.target_modules))):
                continue
            self.places |= places
            if layer in self._layers:
                continue
            columns = len(self._of_column) * (1 + max(place.part for place in places.values()))
            inputs, outputs = local_sizes(layer)
            down, up = (device.zeros(x, dtype) for x in ((columns, inputs), (outputs, columns)))
            low_rank = self._layers[layer] = LowRank(down, up, self._foreign)
            if layer in absorbed:
                absorbed[layer].low_rank = low_rank
            else:
                layer.quant_method = AdaptedMethod(layer.quant_method, low_rank)

    def tensors(self) -> list[Tensor]:
        return [x for each in self._layers.values() for x in (each.down, each.up)]

    def fill(self, slot: int, adapter: Adapter) -> None:
        for each in self._layers.values():
            each.down.unflatten(0, (-1, self.count, self.rank))[:, slot].zero_()
            each.up.unflatten(1, (-1, self.count, self.rank))[:, :, slot].zero_()
        for name, (down, up) in adapter.items():
            place = self.places[name]
            first, each = (place.part * self.count + slot) * self.rank, self._layers[place.layer]
            each.down[first : first + len(down)].copy_(down)
            each.up[:, first : first + len(down)].copy_(up)

    def _foreign(self, tokens: int | None) -> Tensor:
        meta = get_forward_context().attn_metadata

        def of_all() -> Tensor:
            return self.of_row[meta.batch.idx_mapping[meta.span.layout.segment]][:, None]

        slots = meta.shared("adapters", of_all)
        if tokens not in (None, len(slots)):  # Beside experts, each rank may take a share of them.
            slots = meta.shared("own adapters", lambda: sequence_parallel_chunk_impl(slots))
        return meta.shared(f"foreign of {len(slots)}", lambda: slots[..., None] != self._of_column)


def local_sizes(layer: VllmModule) -> tuple[int, int]:
    """Of its input and output on this rank."""
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    return inputs, getattr(layer, "output_size_per_partition", layer.output_size)


def _places(name: str, layer: VllmModule, wanted: list[str] | None) -> Iterator[tuple[str, Place]]:
    """Some checkpoints store a fused layer whole."""
    parent, _, leaf = name.rpartition(".")
    parts = FUSED.get(leaf, {})
    if leaf in ROUTERS or (wanted and not {leaf, *parts} & set(wanted)):
        return
    yield name, Place(layer, 0, None)
    for index, (part, shard) in enumerate(parts.items()):
        yield f"{parent}.{part}", Place(layer, index, shard)
