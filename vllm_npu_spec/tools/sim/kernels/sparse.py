"""The lightning indexer and sparse attention, for TND queries over a paged cache.

The documents do not say what marks an unused place in a selection. Both kernels' source has -1.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_npu_spec.tools.sim.errors import require
from vllm_npu_spec.tools.sim.kernels.registry import kernel, require_contiguous, require_floats
from vllm_npu_spec.tools.sim.state import STATE

_UNUSED = -1
_RUNS = {1 << n for n in range(8)}
_COUNTS = {*range(1, 2049), *range(3072, 8193, 1024)}


def _check_paging(
    query: Tensor,
    key: Tensor,
    query_ends: Tensor,
    kv_lens: Tensor,
    table: Tensor,
    layouts: tuple[str, str],
    sparse_mode: int,
) -> None:
    require(layouts == ("TND", "PA_BSND"), "npu-sim models only TND queries over PA_BSND keys")
    require(sparse_mode in (0, 3), "sparse_mode must be 0 or 3")
    require(query.dim() == 3 and query.numel(), "query must be [T, N, D], and not empty")
    fits = key.dim() == 4 and key.shape[2:] == (1, query.shape[2])
    require(fits, "key must be [blocks, block_size, 1, D]")
    require(key.shape[1] % 16 == 0 and key.shape[1] <= 1024, "block_size must be 16 n, up to 1024")
    for name, tensor, dims in (
        ("query lengths", query_ends, 1),
        ("key lengths", kv_lens, 1),
        ("block_table", table, 2),
    ):
        require(tensor is not None, f"needs {name}")
        fits = (tensor.dtype, tensor.dim(), len(tensor)) == (torch.int32, dims, len(query_ends))
        require(fits, f"{name} must be int32, with one row for each request")


def _requests(
    query: Tensor, key: Tensor, query_ends: Tensor, kv_lens: Tensor, table: Tensor, sparse_mode: int
) -> Iterator[tuple]:
    """Each request's tokens, its cache slots, and how many of those each token may see."""
    ends, (blocks, size) = query_ends.tolist(), key.shape[:2]
    require(ends == sorted(ends) and ends[0] >= 0, "query lengths must be running sums")
    require(ends[-1] == len(query), "query lengths must end at T")
    for start, end, length, row in zip([0, *ends], ends, kv_lens.tolist(), table, strict=False):
        require(0 <= length <= len(row) * size, "a key length exceeds the block table")
        require(not sparse_mode or length >= end - start, "npu-sim wants a key for each query")
        positions = torch.arange(length)
        ids = row[positions // size].long()
        require(bool(((ids >= 0) & (ids < blocks)).all()), "a block id is outside the cache")
        later = torch.arange(end - start).flip(0) * (sparse_mode == 3)
        yield slice(start, end), ids * size + positions % size, length - later


@kernel("npu_lightning_indexer")
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> tuple[Tensor, Tensor]:
    paging = query, key, actual_seq_lengths_query, actual_seq_lengths_key, block_table
    _check_paging(*paging, (layout_query, layout_key), sparse_mode)
    require_floats(query, key)
    require_contiguous(query=query, key=key, weights=weights)
    require(query.shape[1] <= 64 and query.shape[2] == 128, "takes up to 64 heads of 128")
    require(weights.shape == query.shape[:2], "weights must be [T, N]")
    require(weights.dtype in (query.dtype, torch.float32), "weights need q's dtype or float32")
    require(sparse_count in _COUNTS, "sparse_count must be 1 to 2048, or 1024 n up to 8192")
    indices = query.new_full((len(query), 1, sparse_count), _UNUSED, dtype=torch.int32)
    if not (STATE.capture or query.is_meta):
        for tokens, slots, seen in _requests(*paging, sparse_mode):
            keys = key.flatten(0, 2)[slots].float()
            scores = ((query[tokens].float() @ keys.T).relu() * weights[tokens, :, None]).sum(1)
            scores.masked_fill_(torch.arange(len(slots)) >= seen[:, None], -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :sparse_count]
            indices[tokens, 0, : best.shape[1]] = best.where(best < seen[:, None], _UNUSED).int()
    return indices, query.new_empty(0)


@kernel("npu_quant_lightning_indexer")
def quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> Tensor:
    require(query.dtype == key.dtype == torch.int8, "query and key must be int8")
    require(query_quant_mode == key_quant_mode == 0, "both quant modes must be 0")
    halves = dict(weights=weights, query_scale=query_dequant_scale, key_scale=key_dequant_scale)
    require(
        {x.dtype for x in halves.values()} == {torch.float16}, "weights and scales need float16"
    )
    require_contiguous(query=query, key=key, **halves)
    fits = (query_dequant_scale.shape, key_dequant_scale.shape) == (query.shape[:2], key.shape[:3])
    require(fits, "the scales must be [T, N] and [blocks, block_size, 1]")
    require(1 <= sparse_count <= 2048, "sparse_count must be 1 to 2048")
    is_real = not (STATE.capture or query.is_meta)
    keys = key * key_dequant_scale[..., None].float() if is_real else _like(key, torch.float32)
    return lightning_indexer(
        *(query.float(), keys, (weights * query_dequant_scale).float()),
        *(actual_seq_lengths_query, actual_seq_lengths_key, block_table),
        *(layout_query, layout_key, sparse_count, sparse_mode),
    )[0]


def _like(x: Tensor, dtype: torch.dtype, width: int = 0) -> Tensor:
    """For the limits alone, where there are no values."""
    return torch.empty((*x.shape[:-1], width or x.shape[-1]), dtype=dtype, device="meta")


@kernel("npu_kv_quant_sparse_flash_attention")
def kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
) -> Tensor:
    """The page gives the result the query's width, and the wheel's own rule 64 less."""
    require(key_quant_mode == value_quant_mode == 2, "both quant modes must be 2")
    require(key.dtype == value.dtype == torch.int8, "key and value must be int8")
    require(value.data_ptr() == key.data_ptr(), "key and value must share their data")
    require_contiguous(query=query, key=key, value=value)
    widths = 512, 64 * query.element_size(), 16
    require((query.shape[-1], key.shape[-1]) == (576, sum(widths)), "D must be 576, and 656 bytes")
    latents, ropes = _like(key, query.dtype, 512), _like(key, query.dtype, 64)
    if not (STATE.capture or query.is_meta):
        values, ropes, scales = (part.contiguous() for part in key.split(widths, -1))
        latents = (values * scales.view(torch.float32).repeat_interleave(128, -1)).to(query.dtype)
        ropes = ropes.view(query.dtype)
    own, rotary = (part.contiguous() for part in query.split([512, 64], -1))
    return sparse_flash_attention(
        *(own, latents, latents, sparse_indices, scale_value, block_table),
        *(actual_seq_lengths_query, actual_seq_lengths_kv, rotary, ropes, 1),
        *(layout_query, layout_kv, sparse_mode, attention_mode),
    )[0]


@kernel("npu_sparse_flash_attention")
def sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    sparse_block_size: int,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
) -> tuple[Tensor, ...]:
    if (layout_query, layout_kv, block_table) == ("BSND", "BSND", None):
        # Each request's keys are pages of their own. Unpaged, the values may be a copy.
        require(torch.equal(key, value), "key and value must be equal")
        batch, rows = query.shape[:2]
        require(bool((actual_seq_lengths_query == rows).all()), "npu-sim models whole queries")
        pages, ropes = (x.reshape(-1, 16, *x.shape[2:]) for x in (key, key_rope))
        out, *rest = sparse_flash_attention(
            *(query.flatten(0, 1), pages, pages, sparse_indices.flatten(0, 1), scale_value),
            torch.arange(len(pages), dtype=torch.int32).view(batch, -1),
            *(actual_seq_lengths_query.cumsum(0).int(), actual_seq_lengths_kv),
            *(query_rope.flatten(0, 1), ropes, sparse_block_size, "TND", "PA_BSND"),
            *(sparse_mode, attention_mode),
        )
        return out.view(query.shape), *rest
    paging = query, key, actual_seq_lengths_query, actual_seq_lengths_kv, block_table
    _check_paging(*paging, (layout_query, layout_kv), sparse_mode)
    require(attention_mode == 2, "attention_mode must be 2")
    require(sparse_block_size in _RUNS, "sparse_block_size must be a power of two, up to 128")
    require(key.shape[1] % sparse_block_size == 0, "sparse_block_size must divide block_size")
    require(query_rope is not None and key_rope is not None, "needs query_rope and key_rope")
    require_floats(query, key, value, query_rope, key_rope)
    require_contiguous(query=query, query_rope=query_rope, sparse_indices=sparse_indices)
    require_contiguous(key=key, value=value, key_rope=key_rope)
    count, heads, width = query.shape
    require(heads in (1, 2, 4, 8, 16, 32, 64, 128), "heads must be a power of two, up to 128")
    require(width == 512 and query_rope.shape == (count, heads, 64), "D must be 512, and 64 rotary")
    require(key_rope.shape == (*key.shape[:3], 64), "key_rope must be [blocks, block_size, 1, 64]")
    same = value.shape == key.shape and value.data_ptr() == key.data_ptr()
    require(same, "key and value must share their data")
    fits = sparse_indices.dim() == 3 and sparse_indices.shape[:2] == (count, 1)
    fits = fits and sparse_indices.numel() > 0 and sparse_indices.dtype == torch.int32
    require(fits, "sparse_indices must be int32 [T, 1, count]")
    out = torch.full_like(query, torch.nan)
    if not (STATE.capture or query.is_meta):
        for tokens, slots, seen in _requests(*paging, sparse_mode):
            indices = sparse_indices[tokens, 0].long()
            valid = indices != _UNUSED
            require(not (valid[:, 1:] & ~valid[:, :-1]).any(), "valid indices must come first")
            require(bool((indices >= _UNUSED).all()), "an index is negative")
            indices = (
                indices[..., None] * sparse_block_size + torch.arange(sparse_block_size)
            ).flatten(1)
            valid = valid.repeat_interleave(sparse_block_size, 1)
            # As in the kernel's source, a query reads no more indices than it has keys.
            indices, valid = indices[:, : len(slots)], valid[:, : len(slots)]
            valid &= (indices < seen[:, None]) & (torch.arange(valid.shape[1]) < seen[:, None])
            chosen = slots[indices.where(valid, 0)]
            latents, ropes = (x.flatten(0, 2)[chosen].float() for x in (key, key_rope))
            scores = query[tokens].float() @ latents.mT + query_rope[tokens].float() @ ropes.mT
            scores = (scores * scale_value).masked_fill(~valid[:, None], -torch.inf)
            out[tokens] = (scores.softmax(-1) @ latents).to(out.dtype)
    return out, *(query.new_empty(0, dtype=torch.float32) for _ in range(2))
