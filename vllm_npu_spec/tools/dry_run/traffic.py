"""The bytes that one operator reads and writes in the card's memory, if it touches each once."""

from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from vllm_npu_spec.tools.sim.kernels.registry import complete
from vllm_npu_spec.tools.sim.tensors import tensors_in, written_by

_WEIGHT_OF = {"mm": "mat2", "addmm": "mat2", "bmm": "mat2"}
_WEIGHT_OF |= {"npu_quant_matmul": "x2", "npu_transpose_batchmatmul": "weight"}
_GATHERS = {"index", "index_select", "gather", "take", "embedding"}
_OVERWRITES = {"copy_", "fill_", "zero_"}


@dataclass(frozen=True)
class Traffic:
    moved: int
    weights: int = 0  # the part of `moved` that is a matmul's weight
    kv: int = 0  # the part that attention reads from the cache


def size(*values: Any) -> int:
    """A broadcast dimension counts once, and so does a tensor that is passed twice."""
    tensors = {id(tensor): tensor for tensor in tensors_in(values) if tensor.is_meta}
    return sum(
        tensor.itemsize
        * prod(
            n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        for tensor in tensors.values()
    )


class Meter:
    """With no data there is no routing, so tokens are taken to choose their experts uniformly."""

    def __init__(self) -> None:
        self._experts = self._local_experts = 1  # of the latest routing
        self.context = 0  # stands in for the lengths that only the device has

    def measure(self, op: OpOverload, args: Any, kwargs: dict, result: Any) -> Traffic:
        name, named = op._opname, complete(op, args, kwargs)
        if special := getattr(self, f"_{name}", None):
            return special(named, result)
        written = written_by(op, args, kwargs)
        if name in _GATHERS:
            return Traffic(size(args[1:]) + 2 * size(result))
        if name.endswith("_like") or name.startswith("new_"):
            return Traffic(size(result))
        if written and (places := _places_written(name, named)) is not None:
            adds = "add" in name or named.get("accumulate", False)
            return Traffic(size(args[1:]) + (1 + adds) * places * args[0].itemsize)
        read = args[1:] if name in _OVERWRITES else args
        weights = size(named[_WEIGHT_OF[name]]) if name in _WEIGHT_OF else 0
        return Traffic(size(read) + size(result, written), weights)

    def _index_fill_(self, named: dict, result: Any) -> Traffic:
        """On Atlas A2 and A3, CANN copies the whole tensor."""
        return Traffic(size(named["index"]) + 2 * size(result))

    def _npu_fused_infer_attention_score_v2(self, named: dict, result: Any) -> Traffic:
        """The mask is left out: the kernel reads a tile of it, whatever the lengths."""
        keys = named["key"], named["value"], named["key_rope"]
        others = size(named["query"], named["query_rope"], result)
        if named["block_table"] is None:
            return Traffic(others + size(keys))
        a_token = size(keys) // (len(named["key"]) * named["block_size"])
        kv = a_token * sum(named["actual_seq_kvlen"])
        return Traffic(others + kv, kv=kv)

    def _npu_lightning_indexer(self, named: dict, result: Any) -> Traffic:
        kv = len(named["block_table"]) * self.context * size(named["key"][0, 0])
        return Traffic(size(named["query"], named["weights"], result) + kv, kv=kv)

    def _npu_sparse_flash_attention(self, named: dict, result: Any) -> Traffic:
        """Each query gathers its own keys."""
        indices, a_token = (
            named["sparse_indices"],
            size(named["key"][0, 0], named["key_rope"][0, 0]),
        )
        kv = len(indices) * min(indices.shape[-1], self.context) * a_token
        return Traffic(size(named["query"], named["query_rope"], indices, result) + kv, kv=kv)

    def _npu_recurrent_gated_delta_rule(self, named: dict, result: Any) -> Traffic:
        """It reads a state for each request, and writes one for each token."""
        places = len(named["actual_seq_lengths"]) + len(named["value"])
        others = [value for name, value in named.items() if name != "state"]
        return Traffic(size(others, result) + places * size(named["state"][0]))

    def _npu_scatter_pa_kv_cache(self, named: dict, result: Any) -> Traffic:
        return Traffic(2 * size(named["key"], named["value"]) + size(named["slot_mapping"]))

    def _npu_kv_rmsnorm_rope_cache(self, named: dict, result: Any) -> Traffic:
        others = size(named["gamma"], named["cos"], named["sin"], named["index"])
        return Traffic(2 * size(named["kv"]) + others)

    def _npu_add_rms_norm_quant(self, named: dict, result: Any) -> Traffic:
        """The second result is written only for a second scale."""
        return Traffic(size(named, result[0], result[2]))

    def _npu_mrope(self, named: dict, result: Any) -> Traffic:
        rows = len(named["positions"]) * size(named["cos_sin_cache"][0])
        return Traffic(rows + size(named["positions"], named["query"], named["key"], result))

    def _local(self, *rows: Any) -> int:
        """Of tensors with a row for each choice, the rows that chose an expert of this rank."""
        return size(rows) * self._local_experts // self._experts

    def _npu_moe_init_routing_v2(self, named: dict, result: Any) -> Traffic:
        self._experts = named["expert_num"]
        self._local_experts = len(range(*named["active_expert_range"] or [self._experts]))
        inputs = size(named["x"], named["expert_idx"])
        return Traffic(inputs + self._local(result[0]) + size(result[1:]))

    def _grouped(self, x: Tensor, weight: Any, scale: Any, *rows: Any) -> Traffic:
        chosen = 1 - (1 - 1 / self._experts) ** len(x)
        weights, scales = round(chosen * size(weight)), round(chosen * size(scale))
        return Traffic(weights + scales + self._local(x, rows), weights)

    def _npu_grouped_matmul(self, named: dict, result: Any) -> Traffic:
        x, rows = named["x"][0], (named["per_token_scale"], result)
        return self._grouped(x, named["weight"], named["scale"], rows)

    def _npu_grouped_matmul_swiglu_quant_v2(self, named: dict, result: Any) -> Traffic:
        rows = named["x_scale"], result
        return self._grouped(named["x"], named["weight"], named["weight_scale"], rows)

    def _npu_moe_token_unpermute(self, named: dict, result: Any) -> Traffic:
        others = size(named["sorted_indices"], named["probs"], result)
        return Traffic(self._local(named["permuted_tokens"]) + others)


def _places_written(name: str, named: dict) -> int | None:
    """The elements that an indexed write in place changes. None for any other operator."""
    target: Any = named.get("self")
    if name.startswith("scatter"):
        return named["index"].numel()
    if name in ("index_copy_", "index_add_"):
        return named["index"].numel() * target.numel() // max(target.shape[named["dim"]], 1)
    if name in ("index_put_", "_index_put_impl_"):
        places = tuple(slice(None) if index is None else index for index in named["indices"])
        masked = any(index.itemsize == 1 for index in tensors_in(places))
        return target.numel() if masked else target[places].numel()
    return None
