"""The fused operators around MLA: its rope, its cache write, its matmuls by head, and the merge."""

import torch
from torch import Tensor

from vllm_npu_spec.tools.sim.errors import require
from vllm_npu_spec.tools.sim.kernels.dense import normalise
from vllm_npu_spec.tools.sim.kernels.registry import kernel, require_contiguous, require_floats
from vllm_npu_spec.tools.sim.state import STATE

_LATENT, _ROTARY = 512, 64


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return (torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin).to(x.dtype)


@kernel("npu_interleave_rope")
def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    require_floats(x, cos, sin)
    require_contiguous(x=x, cos=cos, sin=sin)
    require(x.dim() == 4 and x.shape[3] == _ROTARY, "x must be [B, N, S, 64]")
    shapes = [(len(x), 1, length, _ROTARY) for length in (1, x.shape[2])]
    require(
        cos.shape == sin.shape and cos.shape in shapes, "cos and sin must be [B, 1, S or 1, 64]"
    )
    return _rotate(x, cos, sin)


@kernel("npu_kv_rmsnorm_rope_cache")
def kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    epsilon: float,
    cache_mode: str,
) -> tuple[Tensor, ...]:
    """The range of `index`, from -1, is that of CANN's page on aclnnKvRmsNormRopeCache."""
    require(cache_mode in ("PA", "PA_BNSD"), "npu-sim models only the cache modes PA and PA_BNSD")
    require_floats(kv, gamma, cos, sin, k_cache, ckv_cache)
    require_contiguous(kv=kv, cos=cos, sin=sin, k_cache=k_cache, ckv_cache=ckv_cache)
    fits = kv.dim() == 4 and (kv.shape[1], kv.shape[3]) == (1, _LATENT + _ROTARY)
    require(fits and gamma.shape == (_LATENT,), "needs kv [B, 1, S, 576] and gamma [512]")
    batch, _, length, _ = kv.shape
    require(cos.shape == sin.shape == (batch, 1, length, _ROTARY), "cos, sin must be [B, 1, S, 64]")
    blocks, block_size = k_cache.shape[:2]
    for cache, width in ((k_cache, _ROTARY), (ckv_cache, _LATENT)):
        fits = cache.shape == (blocks, block_size, 1, width)
        require(fits, "the caches must be [blocks, block_size, 1, 64] and [..., 512]")
    require(blocks >= batch * -(-length // block_size), "the cache needs blocks for each sequence")
    fits = (index.dtype, index.shape) == (torch.int64, (batch * length,))
    require(fits, "index must be int64 [B * S]")
    # Without `is_output_kv`, the last two results hold nothing.
    unset = [kv.new_full((batch, 1, length, width), torch.nan) for width in (_ROTARY, _LATENT)]
    if not (STATE.capture or kv.is_meta):
        slots = [slot for slot in index.tolist() if slot != -1]
        require(len(set(slots)) == len(slots), "indices must be unique")
        require(all(0 <= slot < blocks * block_size for slot in slots), "an index is out of range")
        latent = normalise(kv[..., :_LATENT].float(), gamma, epsilon, kv.dtype)[0]
        for cache, new in ((k_cache, _rotate(kv[..., _LATENT:], cos, sin)), (ckv_cache, latent)):
            cache.flatten(0, 2)[slots] = new.flatten(0, 2)[index >= 0]
    return k_cache, ckv_cache, *unset


@kernel("npu_transpose_batchmatmul")
def transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
) -> Tensor:
    require_floats(input, weight)
    require(input.dim() == weight.dim() == 3, "takes tensors of three dimensions")
    require(perm_x1 in (None, [0, 1, 2], [1, 0, 2]), "perm_x1 must be [0, 1, 2] or [1, 0, 2]")
    require(perm_x2 in (None, [0, 1, 2]), "perm_x2 must be [0, 1, 2]")
    require(perm_y in (None, [1, 0, 2]), "perm_y must be [1, 0, 2]")
    x, (batch, k, n) = input.permute(perm_x1 or [0, 1, 2]), weight.shape
    require((len(x), x.shape[2]) == (batch, k), "input and weight differ in B or K")
    require(k % 16 == n % 16 == 0, "K and N must be multiples of 16")
    require(max(weight.shape) < 65536, "B, K and N must be below 65536")
    require(perm_x1 != [1, 0, 2] or batch * k < 65536, "a transposed input needs B * K below 65536")
    return torch.bmm(x.float(), weight.float()).transpose(0, 1).to(input.dtype).contiguous()


@kernel("npu_attention_update")
def attention_update(
    lse: list[Tensor], local_out: list[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    """No page says what the +inf of a part without keys does. Here it gives NaN."""
    require(1 <= len(lse) == len(local_out) <= 16, "takes 1 to 16 parts, each with its lse")
    require(update_type in (0, 1), "update_type must be 0 or 1")
    require_floats(*local_out)
    shape = local_out[0].shape
    require(
        len(shape) == 2 and all(x.shape == shape for x in local_out), "parts must be [T * N, D]"
    )
    require(shape[1] % 8 == 0 and shape[1] <= 512, "D must be a multiple of 8, up to 512")
    fits = all((x.dtype, x.shape) == (torch.float32, shape[:1]) for x in lse)
    require(fits, "each lse must be float32 [T * N]")
    lses = torch.stack(lse)
    out = (torch.stack(local_out) * lses.softmax(0)[..., None]).sum(0).to(local_out[0].dtype)
    return out, lses.logsumexp(0) if update_type else torch.full_like(lse[0], torch.nan)
