"""The longer reference kernels, in plain torch. `kernels.py` gives their contracts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.finite import finite
from vllm_npu_spec.ops.span import KVCache

QUERY_CHUNK = 256  # bounds the score matrix of a long prefill
CLAMP, GAIN = 7.0, 1.702  # of gpt-oss's SwiGLU


def attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool, window: int | None = None
) -> tuple[Tensor, Tensor]:
    """One request, in float32: query [Q, H, D] over key and value [L, KV heads, width]."""
    num_queries, length = len(query), len(key)
    keys, values = key.float().permute(1, 2, 0), finite(value.float()).transpose(0, 1)
    outs, lses = [], []
    for first in range(0, num_queries, QUERY_CHUNK):
        chunk = query[first : first + QUERY_CHUNK].float() * scale
        grouped = chunk.unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3)  # [KV, group, Q, D]
        scores = (grouped.flatten(1, 2) @ keys).unflatten(1, grouped.shape[1:3])
        if causal:
            at = torch.arange(len(chunk), device=key.device) + first + length - num_queries
            age = at[:, None] - torch.arange(length, device=key.device)
            scores.masked_fill_((age < 0) | (age >= (window or length)), -torch.inf)
        out = (scores.softmax(-1).flatten(1, 2) @ values).unflatten(1, grouped.shape[1:3])
        outs.append(out.flatten(0, 1).transpose(0, 1))
        lses.append(scores.logsumexp(-1).flatten(0, 1).T)
    return torch.cat(outs).to(query.dtype).contiguous(), torch.cat(lses).contiguous()


def read_pages(pages: Tensor, blocks: Tensor, length: int) -> Tensor:
    """The first `length` entries of a request: [length, KV heads, width]."""
    return pages.index_select(0, blocks[: -(-length // pages.shape[1])]).flatten(0, 1)[:length]


def paged_attention(
    query: Tensor,
    query_rope: Tensor | None,
    key_pages: Tensor,
    value_pages: Tensor,
    block_table: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    if query_rope is not None:
        query = torch.cat([query, query_rope], -1)
    parts = []
    requests = zip(query.split(starts.diff().tolist()), block_table, seq_lens.tolist(), strict=True)
    for queries, blocks, length in requests:
        key, value = read_pages(key_pages, blocks, length), read_pages(value_pages, blocks, length)
        if query_rope is not None:
            key, value = torch.cat([key, value], -1), key
        parts.append(attention(queries, key, value, scale, causal, window))
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])


def write_kv(
    key: Tensor, value: Tensor, key_pages: Tensor, value_pages: Tensor, slot_mapping: Tensor
) -> None:
    if KVCache(key_pages, value_pages).is_latent:
        key = finite(key)
    else:
        value = finite(value)
    kept = (slot_mapping >= 0).nonzero()[:, 0]
    key_pages.flatten(0, 1)[slot_mapping[kept]] = key[kept]
    value_pages.flatten(0, 1)[slot_mapping[kept]] = value[kept]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, head: int, neox: bool) -> Tensor:
    heads = x.unflatten(-1, (-1, head))
    turned, rest = heads[..., : 2 * cos.shape[-1]], heads[..., 2 * cos.shape[-1] :]
    a, b = turned.chunk(2, -1) if neox else (turned[..., 0::2], turned[..., 1::2])
    pair = [a * cos - b * sin, b * cos + a * sin]
    parts = pair if neox else [torch.stack(pair, -1).flatten(-2)]
    return torch.cat([*parts, rest], -1).flatten(-2)


def linear(weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def expert(
    gate_up: Tensor, down: Tensor, biases: Sequence[Tensor], index: int, x: Tensor
) -> Tensor:
    """With the two `biases` it is gpt-oss's, whose gates and values alternate and are clamped."""
    if not biases:
        gate, up = F.linear(x, gate_up[index]).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down[index])
    both = F.linear(x, gate_up[index], biases[0][index])
    gate, up = both[:, 0::2].clamp(max=CLAMP), both[:, 1::2].clamp(-CLAMP, CLAMP)
    return F.linear(gate * (gate * GAIN).sigmoid() * (up + 1), down[index], biases[1][index])


def experts(
    gate_up: Tensor,
    down: Tensor,
    biases: Sequence[Tensor],
    first: int,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for chosen in ids.unique().tolist():
        if 0 <= chosen - first < len(gate_up):
            tokens, choice = (ids == chosen).nonzero(as_tuple=True)
            result = expert(gate_up, down, biases, chosen - first, x[tokens])
            out.index_add_(0, tokens, result * weights[tokens, choice, None])
    return out.to(x.dtype)
