"""MoE on Ascend: fused gating, routing and grouped matmuls, all of static shape."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch_npu
from torch import Tensor

from vllm_npu_spec.devices.ascend.dispatch import Dispatch
from vllm_npu_spec.ops.kernels import Routing
from vllm_npu_spec.ops.packed import Packed
from vllm_npu_spec.ops.reference import CLAMP, GAIN

# (rows sorted by expert, rows for each expert) -> rows
GroupedLinear = Packed[Tensor]


def fused_route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor] | None:
    """None for a rule that the fused operators cannot express."""
    sigmoid, logits = routing.scoring == "sigmoid", logits.float()
    group_size = logits.shape[1] // routing.num_groups
    groups_fit = group_size > 2 and routing.num_groups * -(-group_size // 32) * 32 <= 2048
    if not groups_fit or (sigmoid and not routing.renormalize):
        return None
    if not sigmoid and routing.bias is None and routing.top_groups == routing.num_groups:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=routing.top_k)
    else:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k(
            logits,
            routing.top_k,
            bias=None if routing.bias is None else routing.bias.float(),
            k_group=routing.top_groups,
            group_count=routing.num_groups,
            group_select_mode=int(routing.bias is not None),
            norm_type=int(sigmoid),
            routed_scaling_factor=routing.scale if sigmoid else 1,
        )
    if routing.renormalize and not sigmoid:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights if sigmoid or routing.scale == 1 else weights * routing.scale, ids


def grouped_linear(weight: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    return torch_npu.npu_grouped_matmul(
        [rows], [weight.mT], group_list=counts, split_item=2, group_type=0, group_list_type=1
    )[0]


def biased_linear(weight: Tensor, bias: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    grouping = dict(group_list=counts, split_item=2, group_type=0, group_list_type=1)
    return torch_npu.npu_grouped_matmul([rows], [weight.mT], bias=[bias], **grouping)[0]


def clamped_swiglu(x: Tensor) -> Tensor:
    return torch_npu.npu_clipped_swiglu(x, alpha=GAIN, limit=CLAMP, bias=1.0, interleaved=True)


@dataclass(frozen=True)
class LocalExperts:
    """This rank's experts, and the way of tokens to them and back."""

    ids: range
    total: int
    skips: bool  # the way `grouped_skip`

    def sort(
        self, x: Tensor, ids: Tensor, quantize: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows by expert, each choice's row, each expert's count, and the int8 rows' scales.

        A choice of another rank's expert has row -1, and rows past the counts are uninitialised.
        """
        return torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            ids,
            active_num=ids.numel(),
            expert_num=self.total,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=1 if quantize else -1,
            active_expert_range=[self.ids.start, self.ids.stop],
        )

    def combine(self, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        if len(self.ids) == self.total:
            weights = weights.to(rows.dtype)
        elif self.skips:  # CANN's kernel reads no row of weight 0, though no page promises it.
            is_local = (places >= 0).view(weights.shape)
            weights = torch.mul(weights, is_local, out=rows.new_empty(weights.shape))
            places = places.clamp(min=0)
        else:  # As documented, places are distinct: give each remote choice a row of zeros.
            weights, remote = weights.to(rows.dtype), places < 0
            used = (~remote).sum()
            unused = torch.arange(len(rows), device=rows.device) >= used
            rows = rows.masked_fill(unused[:, None], 0)
            places = torch.where(remote, (remote.float().cumsum(0) + (used - 1)).int(), places)
        return torch_npu.npu_moe_token_unpermute(rows, places, probs=weights)


def grouped_experts(
    gate_up: GroupedLinear,
    down: GroupedLinear,
    activation: Callable[[Tensor], Tensor],
    local: LocalExperts,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    dispatch: Dispatch | None = None,
) -> Tensor:
    travel = dispatch or local
    rows, places, counts, _ = travel.sort(x, ids)
    rows = down(activation(gate_up(rows, counts)), counts)
    return travel.combine(rows, places, weights)
