"""The kernel interface, with a plain torch reference for each kernel.

A device overrides what it has better code for. It must override those that read tensors on the
host (marked "reads"), as they cannot be captured. T counts tokens and H query heads.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops import int8, reference, sampling
from vllm_npu_spec.ops.block import BlockAttention, SplitBlock, UnmaskedBlock
from vllm_npu_spec.ops.delta import DeltaRule
from vllm_npu_spec.ops.int8 import Int8Weight, Quantized, StaticInput
from vllm_npu_spec.ops.lookup import LookupKernels
from vllm_npu_spec.ops.packed import Packed
from vllm_npu_spec.ops.paged import Attended, PagedAttention, merge_pair
from vllm_npu_spec.ops.sampling import DrawParams
from vllm_npu_spec.ops.span import KVCache, Layout, Span
from vllm_npu_spec.ops.sparse import SparseAttention
from vllm_npu_spec.ops.ways import Ways

Linear = Packed[Tensor]  # (input [T, in], bias) -> [T, out]
Experts = Packed[Tensor]  # (input [T, hidden], weights, ids) -> [T, hidden]
Int8Norm = Packed[tuple[Quantized, Tensor]]  # (input, residual) -> as `add_rms_norm`


@dataclass(frozen=True)
class Routing:
    """How an MoE layer picks experts. Plain top-k is the case of one group."""

    top_k: int
    renormalize: bool
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    bias: Tensor | None = None  # [experts]: shifts the choice but not the weights


class Latents:
    """MLA's rope and cache write. Made once for a pass, and called by each layer.

    A device may reorder a rotated vector, if it does so for queries and keys alike.
    """

    def __init__(
        self, kernels: "Kernels", positions: Tensor, slot_mapping: Tensor, table: Tensor
    ) -> None:
        self.kernels, self.table = kernels, table
        self.positions, self.slot_mapping = positions, slot_mapping

    def rotate(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """[T, H, rotary] and [T, 1, rotary]."""
        pair = query.flatten(1), key.flatten(1)
        rotated = self.kernels.rope(self.positions, *pair, self.table, key.shape[-1], False)
        return rotated[0].view(query.shape), rotated[1].view(key.shape)

    def store(
        self, query: Tensor, compressed: Tensor, weight: Tensor, eps: float, cache: KVCache
    ) -> Tensor:
        """Normalise, rotate and cache `compressed` [T, latent + rotary]; rotate `query`."""
        latent, key = compressed[:, : len(weight)], compressed[:, None, len(weight) :]
        query, key = self.rotate(query, key)
        latent = self.kernels.rms_norm(latent, weight, eps)
        self.kernels.write_kv(latent[:, None], key, cache, self.slot_mapping)
        return query


class Kernels:
    expert_group: Any = None  # the process group that `dispatch` has to itself
    ways = Ways()  # A device that has several sets its own.
    lookup = LookupKernels()
    skips_rows = False  # `cutoffs` spends no time on a row that has no cut-off

    def plan_attention(self, span: Span, latent: bool = False) -> PagedAttention:
        """`latent` says that the layers are MLA."""
        return PagedAttention(span)

    def plan_block(self, span: Span, window: int | None) -> BlockAttention:
        return UnmaskedBlock(self, span) if window is None else SplitBlock(self, span, window)

    def plan_sparse(self, span: Span) -> SparseAttention:
        return SparseAttention(span)

    def plan_latents(self, positions: Tensor, slot_mapping: Tensor, table: Tensor) -> Latents:
        return Latents(self, positions, slot_mapping, table)

    def plan_delta(self, layout: Layout, decodes: int, places: Tensor, scratch: int) -> DeltaRule:
        return DeltaRule(layout, decodes, places, scratch)

    def write_kv(self, key: Tensor, value: Tensor, cache: KVCache, slot_mapping: Tensor) -> None:
        """Reads. Store [T, KV heads, width] at `slot_mapping` [T] int32, skipping slots of -1.

        Whatever this device's attention would spread from a masked position is made finite.
        """
        reference.write_kv(key, value, *cache, slot_mapping)

    def causal_attention(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Each request's new tokens among themselves, with no cache: (output, log-sum-exp)."""
        requests = zip(*(x.split(layout.host_lens) for x in (query, key, value)), strict=True)
        parts = [reference.attention(q, k, v, scale, causal=True) for q, k, v in requests]
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])

    def full_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """One request's queries over all given keys: (output, log-sum-exp). Never captured."""
        return reference.attention(query, key, value, scale, causal=False)

    def history_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_lens: tuple[int, ...],
        seq_lens: tuple[int, ...],
        scale: float,
    ) -> Attended:
        """`full_attention` for several requests, each with at least one key. Never captured."""
        requests = zip(
            query.split(query_lens), key.split(seq_lens), value.split(seq_lens), strict=True
        )
        outs, lses = zip(*(self.full_attention(*one, scale) for one in requests), strict=True)
        return torch.cat(outs), torch.cat(lses)

    def encoder_attention(
        self, query: Tensor, key: Tensor, value: Tensor, lens: list[int], scale: float
    ) -> Tensor:
        """Unmasked, within each run of so many tokens. All are [T, H, width]. Never captured."""
        runs = zip(
            *(x.transpose(0, 1)[None].split(lens, 2) for x in (query, key, value)), strict=True
        )
        outs = [F.scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v in runs]
        return torch.cat(outs, 2)[0].transpose(0, 1)

    def merge_attention(self, a: Attended, b: Attended) -> Attended:
        """Join attention over two disjoint sets of keys, neither of them empty."""
        return merge_pair(a, b)

    def by_head(self, x: Tensor, weight: Tensor) -> Tensor:
        """[T, H, in] times [H, in, out]."""
        return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the normalised sum and the sum. Neither input is changed."""
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def rope(
        self, positions: Tensor, query: Tensor, key: Tensor, table: Tensor, head: int, neox: bool
    ) -> tuple[Tensor, Tensor]:
        """Rotate query and key, [T, heads * head] each. `table` is [positions, cos then sin]."""
        cos, sin = table[positions, None].chunk(2, -1)
        rotate = partial(reference.rotate, cos=cos, sin=sin, head=head, neox=neox)
        return rotate(query), rotate(key)

    def pack_linear(self, weight: Tensor) -> Linear:
        """Take over a float weight [out, in], in whatever form multiplies fastest."""
        return Packed(reference.linear, weight)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Return expert weights (float32) and ids (int32), each [T, top_k]."""
        logits = logits.float()
        scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(-1)
        choice = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.num_groups:
            groups = choice.unflatten(-1, (routing.num_groups, -1))
            # DeepSeek-V3, which has a bias, ranks a group by its best two; V2 by its best.
            merit = groups.topk(1 if routing.bias is None else 2).values.sum(-1)
            best = merit.topk(routing.top_groups).indices
            dropped = torch.full_like(merit, -torch.inf).scatter(1, best, 0.0)
            choice = (groups + dropped[..., None]).flatten(1)
        ids = choice.topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * routing.scale, ids.int()

    def pack_experts(self, gate_up: Tensor, down: Tensor, first: int, total: int) -> Experts:
        """Reads. Take over float weights [local, 2 * inner, hidden] and [local, hidden, inner].

        They are experts `first` and up, of `total`. The others contribute nothing on this rank.
        """
        return Packed(reference.experts, gate_up, down, (), first)

    def pack_biased_experts(
        self, gate_up: Tensor, down: Tensor, biases: tuple[Tensor, Tensor], first: int, total: int
    ) -> Experts:
        """Reads. As `pack_experts`, for those of gpt-oss."""
        return Packed(reference.experts, gate_up, down, biases, first)

    def plan_dispatch(self, x: Tensor, top_k: int, experts: int) -> object | None:
        """For the way `dispatch`: a last input for the experts, if it can take so many tokens."""
        return None

    def fork(self) -> None:
        """For the way `side_stream`: queue what follows beside the main stream, until `leave`."""

    def leave(self) -> None:
        """Go on with the main stream, which does not wait yet."""

    def join(self) -> None:
        """Make the main stream wait for what was forked, if anything was."""

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """int8 values, and a float32 scale for each vector along the last dimension."""
        return int8.quantize(x)

    def int8_product(self, x: Tensor, values: Tensor) -> Tensor:
        """The sums [T, out] of int8 [T, in] and [out, in], as int32 or float32."""
        return int8.widened_product(x, values)

    def pack_int8_linear(self, weight: Int8Weight) -> Linear:
        return Packed(int8.linear, self.int8_product, weight)

    def pack_int8_norm(
        self, weight: Tensor, eps: float, static: StaticInput | None
    ) -> Int8Norm | None:
        """A norm that also quantizes, if the device has one. Its int8 linears take the result."""
        return None

    def pack_int8_experts(
        self, gate_up: Int8Weight, down: Int8Weight, first: int, total: int
    ) -> Experts:
        return Packed(int8.experts, self.int8_product, gate_up, down, first)

    def cutoffs(self, logits: Tensor, settings: DrawParams, shortlist: int | None) -> Tensor:
        """[N] float32: the lowest of each row's logits [N, V] that min-p, top-k and top-p leave.

        With a `shortlist`, each row that has a top-p also has a top-k within it.
        """
        return sampling.cutoffs(logits, settings, shortlist)

    def draw(
        self, logits: Tensor, settings: DrawParams, cutoffs: Tensor | None, keys: Tensor
    ) -> Tensor:
        """[N] int64: a token of each row, by the noise of its key, or its best if it is greedy."""
        return sampling.draw(logits, settings, cutoffs, keys)

    def summarise(
        self, logits: Tensor, tokens: Tensor, asking: Tensor, best: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of each row: its log-sum-exp, the ids of its `best`, and its token's rank (int32).

        Rows that are not `asking` [N] may get any valid ids.
        """
        return sampling.summarise(logits, tokens, best)
