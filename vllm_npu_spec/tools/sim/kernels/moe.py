"""Expert routing and the grouped matmul. Rows that the device leaves unwritten are NaN."""

from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.tools.sim.errors import require
from vllm_npu_spec.tools.sim.kernels.quant import DTYPES, dynamic_quant, int8_product
from vllm_npu_spec.tools.sim.kernels.registry import (
    FLOATS,
    kernel,
    require_contiguous,
    require_floats,
)
from vllm_npu_spec.tools.sim.state import STATE


def _top(scores: Tensor, k: int) -> Tensor:
    """Ties go to the lower index."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def _garbage(like: Tensor, *shape: int) -> Tensor:
    return like.new_full(shape, torch.nan if like.is_floating_point() else 127)


@kernel("npu_moe_gating_top_k_softmax")
def gating_top_k_softmax(x: Tensor, k: int) -> tuple[Tensor, ...]:
    require_floats(x)
    require(x.dim() == 2, "npu-sim models only x [T, E]")
    require(0 < k <= min(x.shape[1], 1024), "k must be from 1 to the experts, at most 1024")
    scores = x.float().softmax(-1)
    ids = _top(scores, k)
    rows = torch.arange(ids.numel(), dtype=torch.int32).view(k, len(x)).T.contiguous()
    return scores.gather(1, ids).to(x.dtype), ids.int().contiguous(), rows


@kernel("npu_moe_gating_top_k")
def gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Tensor, ...]:
    require_floats(x, *([] if bias is None else [bias]))
    require(x.dim() == 2 and x.shape[1] <= 2048, "x must be [T, E] with at most 2048 experts")
    require(bias is None or bias.shape == x.shape[1:], "bias must be [E]")
    require(renorm == 0, "renorm must be 0")
    require({norm_type, group_select_mode} <= {0, 1}, "norm_type and select mode must be 0 or 1")
    require(1 <= k_group <= group_count, "k_group must be from 1 to group_count")
    size, rest = divmod(x.shape[1], group_count)
    require(size > 2 and not rest, "the groups must be equal, of more than 2 experts")
    require(-(-size // 32) * 32 * group_count <= 2048, "groups padded to 32 exceed 2048 experts")
    require(1 <= k <= size * k_group, "k must be from 1 to the experts of the chosen groups")

    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
    merit = groups.topk(2 if group_select_mode else 1).values.sum(-1)
    dropped = torch.ones_like(merit, dtype=torch.bool).scatter_(1, _top(merit, k_group), False)
    ids = _top(groups.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, ids)
    if norm_type:
        weights /= weights.sum(-1, keepdim=True) + eps
    weights = (weights * routed_scaling_factor).to(x.dtype)
    return weights, ids.int().contiguous(), scores if out_flag else _garbage(scores, *x.shape)


@kernel("npu_moe_init_routing_v2")
def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    scale: Tensor | None,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int] | None,
    row_idx_type: int,
    expert_capacity: int,  # It counts only where rows are dropped, which is not modelled.
) -> tuple[Tensor, ...] | None:
    require(x.dim() == 2 and x.dtype in (*FLOATS, torch.int8), "x must be [T, H], float or int8")
    fits = expert_idx.dtype == torch.int32 and expert_idx.dim() == 2 and len(expert_idx) == len(x)
    require(fits, "expert_idx must be int32 [T, k]")
    require(0 < expert_num <= 10240, "expert_num must be from 1 to 10240")
    low, high = active_expert_range or (0, expert_num)
    require(0 <= low < high <= expert_num, "active_expert_range must lie within expert_num")
    ids = expert_idx.flatten()
    require(expert_tokens_num_type in (1, 2), "npu-sim models only counts; there is no running sum")
    require(quant_mode in (-1, 1) and row_idx_type in (0, 1), "that mode is not modelled")
    smoothing = None
    if quant_mode == 1:
        fits = scale is None or scale.shape == (high - low, x.shape[1]) or not len(x)
        require(fits, "npu-sim models only a smoothing scale [experts, H]")
        smoothing, scale = scale, None
    fits = scale is None or (scale.dtype == torch.float32 and scale.shape == x.shape[:1])
    require(fits, "scale must be float32 [T]")
    if x.is_meta:
        return None
    require(bool((ids < expert_num).all()), "an expert id is not below expert_num")

    everyone = ids.masked_fill(ids < low, expert_num).argsort(stable=True)  # own experts first
    order = everyone[(ids[everyone] >= low) & (ids[everyone] < high)]
    room = min(active_num, len(ids)) if active_num > 0 else len(ids)
    kept = order[:room]
    taken, steps = (
        x[kept // expert_idx.shape[1]],
        None if scale is None else scale[kept // expert_idx.shape[1]],
    )
    if quant_mode == 1:
        smoothed = taken if smoothing is None or not len(x) else taken * smoothing[ids[kept] - low]
        taken, steps = dynamic_quant(smoothed, None)
    rows, scales = _garbage(taken, room, x.shape[1]), torch.full((room,), torch.nan)
    rows[: len(kept)] = taken
    if steps is not None:
        scales[: len(kept)] = steps
    row_idx = torch.full_like(ids, -1)
    if row_idx_type:  # Each row names its choice, where otherwise each choice names its row.
        row_idx[:] = everyone
    else:
        row_idx[order] = torch.arange(len(order), dtype=torch.int32)
    counts = torch.bincount(ids[order] - low, minlength=high - low)
    if expert_tokens_num_type == 2:  # Pairs of an expert and its count, for those that have rows.
        (used,) = counts.nonzero(as_tuple=True)
        counts = F.pad(
            torch.stack([used + low, counts[used]], 1), (0, 0, 0, expert_num - len(used))
        )
    if not expert_tokens_num_flag:
        counts.fill_(-1)
    return rows, row_idx, counts, scales


def _only(tensors: list[Tensor] | None, name: str) -> Any:
    require(not tensors or len(tensors) == 1, f"npu-sim models only one tensor in {name}")
    return tensors[0] if tensors else None


def _group_bounds(
    group_list: Tensor, group_list_type: int, groups: int, rows: int
) -> list[tuple[int, int]]:
    fewest = 2 if group_list_type else 1
    require(fewest <= groups <= 1024, "takes 2 to 1024 groups, or one as a running sum")
    fits = group_list is not None and (group_list.dtype, group_list.shape) == (
        torch.int64,
        (groups,),
    )
    require(fits, "group_list must be an int64 tensor [E]")
    require(group_list_type in (0, 1), "npu-sim models only group_list_type 0 and 1")
    if group_list.is_meta:
        return []
    ends = accumulate(group_list.tolist()) if group_list_type else group_list.tolist()
    bounds = list(pairwise([0, *ends]))
    # The documentation wants the groups to cover x. Expert parallelism leaves a tail.
    require(all(start <= end <= rows for start, end in bounds), "group_list does not fit x's rows")
    return bounds


def _check_int4(x: Tensor, weight: Tensor, scale: Tensor, correction: Tensor) -> None:
    """CANN's A8W4. A scale for each channel, and K in 64s, are from its source and its users."""
    experts, k, n = len(weight), weight.shape[1], weight.shape[2] * 8
    require(x.dtype == torch.int8, "int4 weights, eight in an int32, need an int8 x")
    require(weight.is_contiguous(), "int4 weights cannot be transposed")
    require(k % 64 == 0 and n % 64 == 0, "int4 weights in NZ need K and N in multiples of 64")
    shape = (experts, 1, n)
    fits = scale is not None and (scale.dtype, scale.shape) == (torch.int64, shape)
    require(fits, f"int4 weights need an int64 scale {list(shape)}")
    fits = correction is not None and correction.dtype == torch.float32
    require(fits and correction.shape == (experts, n), "int4 weights need a float32 bias [E, N]")


def _int4_product(x: Tensor, weight: Tensor, scale: Tensor, correction: Tensor) -> Tensor:
    """As documented: ((x - 8) @ weight) * scale + bias, for one group."""
    fields = (weight[..., None] >> torch.arange(0, 32, 4)) & 15
    values = (fields - 16 * (fields > 7)).flatten(1)
    factors = scale.flatten().view(torch.float32)[::2]
    return (int8_product(x.int() - 8, values) * factors + correction).float()


@kernel("npu_grouped_matmul")
def grouped_matmul(
    x: Any,
    weight: Any,
    bias: Any,
    scale: Any,
    per_token_scale: Any,
    group_list: Tensor,
    split_item: int,
    group_type: int,
    group_list_type: int,
    output_dtype: int | None,
) -> list[Tensor] | None:
    require(
        group_type != -1,
        "separate products run in tiles of 256 columns with no split of K, which leaves cores "
        "idle at a projection's sizes; use one matmul",
    )
    x, weight = _only(x, "x"), _only(weight, "weight")
    scale, per_token = _only(scale, "scale"), _only(per_token_scale, "per_token_scale")
    require(split_item in (2, 3) and group_type == 0, "needs split_item 2 or 3 and group_type 0")
    fits = x.dim() == 2 and weight.dim() == 3 and x.shape[1] == weight.shape[1]
    require(fits, "needs x [M, K] and weight [E, K, N]")
    require_contiguous(x=x)
    require(max(weight.shape[1:]) < 65536, "K and N must be below 65536")
    bounds = _group_bounds(group_list, group_list_type, len(weight), len(x))
    dtype = x.dtype if output_dtype is None else DTYPES.get(output_dtype)
    bias, quantized, int4 = _only(bias, "bias"), x.dtype == torch.int8, weight.dtype == torch.int32
    require(int4 or not quantized or bias is None, "npu-sim models no bias for int8 weights")
    if per_token is not None:
        fits = (per_token.dtype, per_token.shape) == (torch.float32, x.shape[:1])
        require(fits, "per_token_scale must be float32 [M]")
    if int4:
        _check_int4(x, weight, scale, bias)
        require(x.shape[1] <= 18432, "int4 weights need K of at most 18432")
        require(group_list_type == 1 or len(weight) == 1, "int4 reads group_list as counts")
        require(per_token is not None, "int4 weights need a per_token_scale")
        require(dtype in FLOATS, "int8 x needs a floating-point output_dtype")
    elif quantized:
        require(weight.dtype == torch.int8, "int8 x needs an int8 weight")
        require(dtype in FLOATS, "int8 x needs a floating-point output_dtype")
        needed = dtype if dtype == torch.bfloat16 else torch.float32
        fits = scale is not None and (scale.dtype, scale.shape) == (needed, weight.shape[::2])
        require(fits, f"{dtype} output needs a {needed} scale [E, N]")
    else:
        require_floats(x, weight)
        require(dtype == x.dtype, "output_dtype must be x's dtype")
        require(scale is None and per_token is None, "scales need int8 inputs")
        needed = torch.float16 if dtype == torch.float16 else torch.float32
        fits = bias is None or (bias.dtype, bias.shape) == (needed, weight.shape[::2])
        require(fits, f"{dtype} needs a {needed} bias [E, N]")
    if x.is_meta:
        return None

    y = torch.full((len(x), weight.shape[2] * (8 if int4 else 1)), torch.nan, dtype=torch.float32)
    for expert, (start, end) in enumerate(bounds):
        if start == end:
            continue
        if int4:
            y[start:end] = _int4_product(x[start:end], weight[expert], scale[expert], bias[expert])
        elif quantized:
            y[start:end] = int8_product(x[start:end], weight[expert]).float() * scale[expert]
        else:
            y[start:end] = x[start:end].float() @ weight[expert].float()
            y[start:end] += 0 if bias is None else bias[expert]
    return [(y if per_token is None else y * per_token[:, None]).to(dtype)]


@kernel("npu_grouped_matmul_swiglu_quant_v2")
def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Any,
    weight_scale: Any,
    x_scale: Tensor,
    group_list: Tensor,
    weight_assist_matrix: Any,
    group_list_type: int,
) -> tuple[Tensor, Tensor]:
    weight, weight_scale = _only(weight, "weight"), _only(weight_scale, "weight_scale")
    require(
        weight.dtype != torch.int32,
        "CANN takes int4 weights in NZ for four times their size, and goes out of bounds; "
        "use npu_grouped_matmul",
    )
    fits = x.dim() == 2 and weight.dim() == 3 and x.shape[1] == weight.shape[1]
    require(fits, "needs x [M, K] and weight [E, K, N]")
    experts, k, n = weight.shape
    require(k < 65536 and n <= 10240 and n % 2 == 0, "needs K below 65536 and an even N to 10240")
    require(x.dtype == weight.dtype == torch.int8, "x and weight must be int8")
    require(not weight_assist_matrix, "weight_assist_matrix is only for int4 weights")
    fits = (weight_scale.dtype, weight_scale.shape) == (torch.float32, (experts, n))
    require(fits, "weight_scale must be float32 [E, N]")
    fits = (x_scale.dtype, x_scale.shape) == (torch.float32, x.shape[:1])
    require(fits, "x_scale must be float32 [M]")
    bounds = _group_bounds(group_list, group_list_type, experts, len(x))
    rows, scales = _garbage(x, len(x), n // 2), _garbage(x_scale, len(x))
    for expert, (start, end) in enumerate(bounds):
        if start < end:
            y = int8_product(x[start:end], weight[expert]).float() * weight_scale[expert]
            gate, up = (y * x_scale[start:end, None]).chunk(2, -1)
            rows[start:end], scales[start:end] = dynamic_quant(F.silu(gate) * up, None)
    return rows, scales


@kernel("npu_moe_token_unpermute")
def token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> Tensor | None:
    """A row of weight zero is not read. That is from the kernel's source; no page says so."""
    require_floats(permuted_tokens)
    require(permuted_tokens.dim() == 2, "permuted_tokens must be [T * k, H]")
    rows = len(permuted_tokens)
    fits = (sorted_indices.dtype, sorted_indices.shape) == (torch.int32, (rows,))
    require(fits, "sorted_indices must be int32 [T * k]")
    if probs is None:
        probs = permuted_tokens.new_ones(rows, 1)
    require_floats(probs)
    require(probs.dim() == 2 and probs.numel() == rows, "probs must be [T, k]")
    require(probs.shape[1] <= 512, "k must not exceed 512")
    if permuted_tokens.is_meta:
        return None
    require(all(0 <= row < rows for row in sorted_indices.tolist()), "an index is out of range")
    # The documentation forbids any repeat. vllm-ascend repeats one, with weight zero, for the
    # experts of other ranks.
    weighted = sorted_indices[probs.flatten() != 0]
    is_unique = STATE.capture or len(weighted.unique()) == len(weighted)  # A capture has no values.
    require(is_unique, "indices that carry weight must be unique")
    picked = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    picked.masked_fill_(probs[..., None] == 0, 0)
    return (picked * probs[..., None]).sum(1).to(permuted_tokens.dtype)
