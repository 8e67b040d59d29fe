"""Dispatch and combine between expert-parallel ranks, whose group's name is its name in torch.

What `assist_info_for_combine` holds is not documented. Here it has each row's token and choice.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from vllm_npu_spec.tools.sim.errors import require
from vllm_npu_spec.tools.sim.kernels.quant import dynamic_quant
from vllm_npu_spec.tools.sim.kernels.registry import kernel, require_floats


def _check(x: Tensor, ids: Tensor, ranks: int, rank: int, experts: int) -> None:
    is_a3 = "_93" in os.environ.get("NPU_SIM_CHIP", "")
    hidden = x.shape[-1]
    require(x.dim() == ids.dim() == 2 and ids.dtype == torch.int32, "needs int32 ids [BS, K]")
    require(0 < len(ids) <= (512 if is_a3 else 256), "has too many tokens on a rank")
    fits = 1024 <= hidden <= 8192 if is_a3 else hidden <= 7168 and hidden % 32 == 0
    require(fits, f"does not take the hidden size {hidden}")
    fits = 2 <= ranks <= 768 if is_a3 else ranks in (*range(2, 9), 16, 32, 64, 128, 256)
    require(fits and 0 <= rank < ranks, f"does not take rank {rank} of {ranks}")
    require(experts <= 1024 and experts % ranks == 0, "needs up to 1024 experts, evenly divided")
    require(ids.shape[1] <= min(16, experts), "K must be at most 16")


def _from_all(x: Tensor, group_ep: str) -> Tensor:
    """Like the operator without `global_bs`, it needs the same shape on every rank."""
    group = _resolve_process_group(group_ep)  # type: ignore[arg-type]
    shapes: list[object] = [None] * group.size()
    dist.all_gather_object(shapes, tuple(x.shape), group)
    require(len(set(shapes)) == 1, f"the ranks bring different batches: {shapes}")
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in shapes]
    dist.all_gather(parts, x.contiguous(), group)
    return torch.cat(parts)


@kernel("npu_moe_distribute_dispatch_v2")
def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    quant_mode: int,
) -> tuple[Tensor, ...] | None:
    _check(x, expert_ids, ep_world_size, ep_rank_id, moe_expert_num)
    require_floats(x)
    require(len(x) == len(expert_ids) and quant_mode in (0, 2), "quant_mode must be 0 or 2")
    if x.is_meta:
        return None
    ordered = expert_ids.sort().values
    fits = (ordered.diff() > 0).all() and ordered.min() >= 0 and ordered.max() < moe_expert_num
    require(fits, "a token's expert ids must be distinct and in range")
    local, top_k = moe_expert_num // ep_world_size, expert_ids.shape[1]
    x, ids = _from_all(x, group_ep), _from_all(expert_ids, group_ep).flatten() - ep_rank_id * local
    order = ids.argsort(stable=True)
    order, room = order[(ids[order] >= 0) & (ids[order] < local)], len(x) * min(local, top_k)
    rows, scales = x.new_full((room, x.shape[1]), torch.nan), torch.full((room,), torch.nan)
    rows[: len(order)] = x[order // top_k]
    if quant_mode:
        rows, scales = dynamic_quant(rows, None)
    sources = torch.full((room * 128,), -1, dtype=torch.int32)
    sources[: len(order)] = order
    counts, unused = torch.bincount(ids[order], minlength=local), sources.new_empty(0)
    return (
        rows,
        scales,
        sources,
        counts,
        sources.new_zeros(moe_expert_num),
        unused,
        scales[:0].clone(),
    )


@kernel("npu_moe_distribute_combine_v2")
def combine(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
) -> Tensor | None:
    _check(expand_x, expert_ids, ep_world_size, ep_rank_id, moe_expert_num)
    require_floats(expand_x)
    require(ep_send_counts.dtype == assist_info_for_combine.dtype == torch.int32, "needs int32")
    fits = (expert_scales.dtype, expert_scales.shape) == (torch.float32, expert_ids.shape)
    require(fits, "expert_scales must be float32 [BS, K]")
    if expand_x.is_meta:
        return None
    sources = _from_all(assist_info_for_combine[: len(expand_x)], group_ep).long()
    rows, choices = _from_all(expand_x.float(), group_ep), expert_ids.numel()
    own = (sources >= 0) & (sources // choices == ep_rank_id)
    results = rows.new_full((choices, rows.shape[1]), torch.nan)
    results[sources[own] % choices] = rows[own]
    return (
        (results.unflatten(0, expert_ids.shape) * expert_scales[..., None])
        .sum(1)
        .to(expand_x.dtype)
    )
