"""The bytes that one operator reads and writes in the card's memory, if it touches each once."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from vllm_npu_spec.tools.sim.kernels.registry import complete
from vllm_npu_spec.tools.sim.tensors import tensors_in, written_by

_WEIGHT_OF = {"mm": "mat2", "addmm": "mat2", "bmm": "mat2"}
_WEIGHT_OF |= {"baddbmm": "batch2", "baddbmm_": "batch2"}
_WEIGHT_OF |= {"npu_quant_matmul": "x2", "npu_transpose_batchmatmul": "weight"}
_GATHERS = {"index", "index_select", "gather", "take", "embedding"}
_OVERWRITES = {"copy_", "fill_", "zero_"}


@dataclass(frozen=True)
class Traffic:
    moved: int
    weights: int = 0  # the part of `moved` that is a matmul's weight
    kv: int = 0  # the part that attention reads from the cache, without any padding
    flops: float = 0  # of a matmul or of attention. Int8 counts half, as it runs twice as fast.
    attends: bool = False
    sent: int = 0  # by a collective
    ranks: tuple[int, ...] = ()  # of a collective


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
        self._experts = self._local_experts = self._choices = 1  # of the latest routing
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
        moved = size(read) + size(result, written)
        if name not in _WEIGHT_OF:
            return Traffic(moved)
        weight = named[_WEIGHT_OF[name]]
        # A batched product in float32 is the delta rule's, between activations and states.
        is_weight = weight.dim() == 2 or weight.itemsize < 4
        return Traffic(
            moved,
            size(weight) * is_weight,
            flops=result.numel() * weight.shape[-2] * weight.itemsize,
        )

    def _index_fill_(self, named: dict, result: Any) -> Traffic:
        """On Atlas A2 and A3, CANN copies the whole tensor."""
        return Traffic(size(named["index"]) + 2 * size(result))

    def _npu_fused_infer_attention_score_v2(self, named: dict, result: Any) -> Traffic:
        """The causal mask is left out: the kernel reads a tile of it, whatever the lengths."""
        query, keys = named["query"], (named["key"], named["value"], named["key_rope"])
        others, lens = size(query, named["query_rope"], result), named["actual_seq_kvlen"]
        a_key = 4 * query.numel() / len(lens)  # operations, for a request of the mean size
        if named["block_table"] is None:
            return Traffic(others + size(keys), flops=a_key * lens[-1], attends=True)
        a_token, needed = size(keys) // (len(named["key"]) * named["block_size"]), sum(lens)
        if query.dim() == 4:  # It has a mask for each query, and declares more keys than there are.
            others += query.shape[1] * sum(lens)
            needed = sum(min(length, self.context + query.shape[1]) for length in lens)
        read = others + a_token * sum(lens)
        return Traffic(read, kv=a_token * needed, flops=a_key * sum(lens), attends=True)

    def _npu_lightning_indexer(self, named: dict, result: Any) -> Traffic:
        kv = len(named["block_table"]) * self.context * size(named["key"][0, 0])
        moved, flops = (
            size(named["query"], named["weights"], result) + kv,
            2 * named["query"].numel(),
        )
        return Traffic(moved, kv=kv, flops=flops * self.context, attends=True)

    _npu_quant_lightning_indexer = _npu_lightning_indexer

    def _npu_kv_quant_sparse_flash_attention(self, named: dict, result: Any) -> Traffic:
        apart = {"query_rope": named["query"][..., :0], "key_rope": named["key"][..., :0]}
        return self._npu_sparse_flash_attention({"sparse_block_size": 1} | named | apart, result)

    def _npu_sparse_flash_attention(self, named: dict, result: Any) -> Traffic:
        """Each query gathers its own keys, even where a request's queries all need the same."""
        query, indices, run = named["query"], named["sparse_indices"], named["sparse_block_size"]
        keys = min(indices.shape[-1] * run, self.context)
        a_query = keys * size(named["key"][0, 0], named["key_rope"][0, 0])
        moved = size(query, named["query_rope"], indices, result) + len(query) * a_query
        needed = a_query * len(query if run == 1 else named["block_table"])
        return Traffic(moved, kv=needed, flops=4 * query.numel() * keys, attends=True)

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

    @property
    def _rows(self) -> float:
        """The choices, of all ranks' tokens, that fall on an expert of this rank."""
        return self._choices * self._local_experts / self._experts

    def _local(self, *rows: Any) -> int:
        """Of tensors that have room for more rows than that."""
        return round(sum(size(x) / len(x) for x in tensors_in(rows)) * self._rows)

    def _npu_moe_distribute_dispatch_v2(self, named: dict, result: Any) -> Traffic:
        ranks, self._experts = named["ep_world_size"], named["moe_expert_num"]
        self._local_experts, self._choices = (
            self._experts // ranks,
            ranks * named["expert_ids"].numel(),
        )
        return self._exchange(result[0], ranks)

    def _npu_moe_distribute_combine_v2(self, named: dict, result: Any) -> Traffic:
        return self._exchange(named["expand_x"], named["ep_world_size"])

    def _exchange(self, rows: Tensor, ranks: int) -> Traffic:
        """Each row goes by itself, so a host's cards cannot share what crosses to another host."""
        return Traffic(self._local(rows), sent=self._local(rows), ranks=(0, ranks - 1))

    def _npu_moe_init_routing_v2(self, named: dict, result: Any) -> Traffic:
        self._experts, self._choices = named["expert_num"], named["expert_idx"].numel()
        self._local_experts = len(range(*named["active_expert_range"] or [self._experts]))
        inputs = size(named["x"], named["expert_idx"])
        return Traffic(inputs + self._local(result[0]) + size(result[1:]))

    def _grouped(self, x: Tensor, weight: Any, scale: Any, *rows: Any) -> Traffic:
        matrices = weight[0]
        # A linear layer in W4A8 is one group, and follows no routing.
        is_routed = len(matrices) > 1
        chosen = 1 - (1 - 1 / self._experts) ** self._choices if is_routed else 1
        weights, scales = round(chosen * size(weight)), round(chosen * size(scale))
        moved = weights + scales + (self._local(x, rows) if is_routed else size(x, rows))
        a_row = size(matrices[0]) * (2 if matrices.dtype == torch.int32 else 1)
        return Traffic(moved, weights, flops=a_row * (self._rows if is_routed else len(x)))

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
