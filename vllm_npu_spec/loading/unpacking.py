"""Read a float weight back from a packed model, as the model held it before packing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.layers.attention.mla import LatentAttention
from vllm_npu_spec.loading.released import Released

COLUMNS = 256  # read at a time


def current_values(part: Iterable[VllmModule], layer: VllmModule, name: str) -> Tensor | None:
    """On the host, or None for a quantized layer. `part` has the layer's neighbours."""
    weight = getattr(layer, name, None)
    if not isinstance(weight, Released):
        return None if weight is None else weight.data.cpu()
    for attention in (each for each in part if isinstance(each, LatentAttention)):
        indexer = attention.parts.indexer
        if layer is attention.parts.kv_b_proj:
            return torch.cat([attention.key_up, attention.value_up.mT], 1).flatten(0, 1).cpu()
        if indexer and layer in (indexer.wk, indexer.weights_proj):
            both = _through_identity(indexer.wk_weights_proj).tensor_split([indexer.head_dim])
            return both[layer is indexer.weights_proj]
    return _through_identity(layer)


def _through_identity(layer: VllmModule) -> Tensor:
    """Exact in any form, since each sum has one term."""
    sizes = "input_size_per_partition", "input_size", "embedding_dim"
    width = next(getattr(layer, name) for name in sizes if hasattr(layer, name))
    index = torch.arange(width, device=get_device().torch_device)
    rows = ((some[:, None] == index).to(layer.weight.dtype) for some in index.split(COLUMNS))
    return torch.cat([layer.packed(x, None).cpu() for x in rows]).T
