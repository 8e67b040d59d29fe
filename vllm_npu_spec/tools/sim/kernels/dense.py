"""The KV write, norms, the activation and rope."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.tools.sim.errors import require
from vllm_npu_spec.tools.sim.kernels.registry import kernel, require_contiguous, require_floats
from vllm_npu_spec.tools.sim.state import STATE

_INDICES = (torch.int32, torch.int64)


@kernel("npu_scatter_pa_kv_cache")
def scatter_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str,
) -> None:
    require(cache_mode in ("Norm", None), f"cache_mode {cache_mode} is another layout than Norm")
    require_floats(key, value, key_cache, value_cache)
    require_contiguous(
        key=key, value=value, key_cache=key_cache, value_cache=value_cache, slots=slot_mapping
    )
    require(key.dim() == value.dim() == 3, "key and value must be [T, Nkv, D]")
    require(key.shape[:2] == value.shape[:2], "key and value differ in tokens or heads")
    for new, cache in ((key, key_cache), (value, value_cache)):
        fits = cache.shape == (*key_cache.shape[:2], *new.shape[1:])
        require(fits, f"a cache must be [blocks, block_size, Nkv, D], not {list(cache.shape)}")
    require(slot_mapping.dtype in _INDICES, "slots must be int32 or int64")
    require(slot_mapping.shape == key.shape[:1], "needs one slot for each token")
    if STATE.capture or key.is_meta:
        return
    slots = [slot for slot in slot_mapping.tolist() if slot >= 0]
    require(len(set(slots)) == len(slots), "slots must be unique")
    require(max(slots, default=-1) < key_cache.shape[:2].numel(), "a slot is outside the cache")
    kept = slice(None) if len(slots) == len(key) else slot_mapping >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.flatten(0, 1).index_copy_(0, slot_mapping[kept].long(), new[kept])


def normalise(
    x: Tensor, gamma: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    require(
        gamma.dim() and x.shape[-gamma.dim() :] == gamma.shape, "gamma must match the last dims"
    )
    root = x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True).add_(epsilon).sqrt_()
    return (x / root * gamma).to(dtype).contiguous(), root.reciprocal()


@kernel("npu_rms_norm")
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_floats(input)
    require(gamma.dtype in (input.dtype, torch.float32), "gamma needs x's dtype or float32")
    return normalise(input.float(), gamma, epsilon, input.dtype)


@kernel("npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    require_floats(x1, x2, gamma)
    require(x1.shape == x2.shape, "x1 and x2 must have one shape")
    require(x1.numel(), "takes no empty tensors")
    total = x1.float() + x2
    return *normalise(total, gamma, epsilon, x1.dtype), total.to(x1.dtype).contiguous()


@kernel("npu_swiglu")
def swiglu(input: Tensor, dim: int) -> Tensor:
    require_floats(input)
    require(input.numel(), "takes no empty tensors")
    require(input.shape[dim] % 2 == 0, "the split dimension must be even")
    gate, up = input.float().chunk(2, dim)
    return (F.silu(gate) * up).to(input.dtype).contiguous()


@kernel("npu_clipped_swiglu")
def clipped_swiglu(x: Tensor, alpha: float, limit: float, bias: float, interleaved: bool) -> Tensor:
    require_floats(x)
    require_contiguous(x=x)
    require(x.dim() > 1 and x.shape[-1] % 2 == 0, "needs two dimensions, of which the last is even")
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.float().chunk(2, -1)
    a, b = a.clamp(max=limit), b.clamp(-limit, limit)
    return (a * torch.sigmoid(alpha * a) * (b + bias)).to(x.dtype).contiguous()


@kernel("npu_mrope")
def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None,
    rotary_mode: str,
    cache_mode: str | None,
) -> tuple[Tensor, ...] | None:
    axes = 3 if mrope_section and any(mrope_section) else 1
    require(cache_mode in (None, "default", "interleave"), "cache_mode: default or interleave")
    require(rotary_mode in ("half", "interleave"), "rotary_mode must be half or interleave")
    require_floats(query, key, cos_sin_cache)
    fits = positions.shape[:-1] == (3,) * (axes > 1) and positions.dtype in _INDICES
    require(fits, "positions must be integer [T], or [3, T] with sections")
    require(cos_sin_cache.dim() == 2, "the cache must be [max_pos, rot]")
    limit, rot = cos_sin_cache.shape
    require(head_size % 32 == rot % 32 == 0, "head size and rot must be multiples of 32")
    require(0 < rot <= head_size, "rot must not exceed the head size")
    for x in (query, key):
        fits = x.dim() == 2 and len(x) == positions.shape[-1] and x.shape[1] % head_size == 0
        require(fits, f"query and key must be [T, N * D], not {list(x.shape)}")
    if query.is_meta:
        return None
    inside = all(0 <= position < limit for position in positions.flatten().tolist())
    require(inside, f"a position is outside the cache's {limit} rows")
    angles = cos_sin_cache[positions].float()
    if mrope_section and axes > 1:  # Each frequency takes its position from one axis.
        require(sum(mrope_section) == rot // 2, "the sections must add up to rot / 2")
        column = torch.arange(rot // 2)
        axis = torch.arange(3).repeat_interleave(torch.tensor(mrope_section))
        if cache_mode == "interleave":
            axis = (column % 3).where(column < 3 * mrope_section[1], 0)
        angles = angles.gather(0, axis.repeat(2).expand(1, *angles.shape[1:]))[0]
    cos, sin = angles.unsqueeze(1).chunk(2, -1)
    if rotary_mode == "half":
        first, second = slice(0, rot // 2), slice(rot // 2, rot)
    else:
        first, second = slice(0, rot, 2), slice(1, rot, 2)

    def rotate(x: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, head_size))
        a, b = heads[..., first], heads[..., second]
        out = heads.clone(memory_format=torch.contiguous_format)
        out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
        return out.flatten(1)

    return rotate(query), rotate(key)
