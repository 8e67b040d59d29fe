"""Trials of the cache and of attention, with lengths past 512 and 2,048 keys and shared blocks."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.reference import read_pages
from vllm_npu_spec.ops.span import KVCache, Layout
from vllm_npu_spec.proof.compare import DEVICE, REFERENCE, in_float32, on_device
from vllm_npu_spec.proof.requests import BLOCK, LATENT, Indexed, Requests, as_set, attend_sharply
from vllm_npu_spec.proof.trials.rowwise import EPS, POSITIONS, rope_table
from vllm_npu_spec.proof.trials.trial import Load, Trial, of_kernel, on_both

LENGTHS = 2100, 17, 600, 128, 130  # of keys
TIMED_LENGTH = 2048
CHUNK = 150  # tokens of a prefill


def lengths_of(load: Load, first: int = 0) -> list[int]:
    return list(
        islice(cycle([TIMED_LENGTH] if load.timed else LENGTHS), first, first + load.segments)
    )


def _slots(load: Load) -> tuple[Tensor, int]:
    """With padding among them, and none in block 0. Also the blocks that the cache needs."""
    blocks = load.tokens // BLOCK + 3
    slots = (torch.randperm((blocks - 1) * BLOCK)[: load.tokens] + BLOCK).int()
    slots[1::4] = -1
    return slots, blocks


def _within_margins(pages: list[Tensor]) -> KVCache:
    """A block either side of the cache is compared too, so that a stray write shows."""
    return KVCache(*(x[1:-1] for x in pages))


def _pages(load: Load, blocks: int, heads: int, widths: list[int]) -> list[Tensor]:
    return [torch.zeros(blocks + 2, BLOCK, heads, width, dtype=load.dtype) for width in widths]


def write_kv(load: Load, heads: int, widths: list[int]) -> Trial:
    def prepare(kernels: Kernels, pages: list[Tensor], slots: Tensor, *new: Tensor) -> Any:
        def write() -> list[Tensor]:
            kernels.write_kv(new[0], new[1], _within_margins(pages), slots)
            return pages

        return write

    (slots, blocks), new = _slots(load), (load.randn(load.tokens, heads, n) for n in widths)
    return on_both(prepare, _pages(load, blocks, heads, widths), slots, *new)


def latents(load: Load, heads: int, latent: int, rotary: int) -> Trial:
    """Only the scores are fixed: a device may reorder the rotated vectors."""

    def scores(query: Tensor, keys: Tensor) -> Tensor:
        return keys.flatten(0, -2).float() @ query.flatten(0, 1).float().T

    def prepare(kernels: Kernels, plan: Any, pages: list[Tensor], *inputs: Tensor) -> Any:
        query, compressed, weight = inputs

        def call() -> list[Tensor]:
            each = kernels.plan_latents(*plan)
            stored = each.store(query, compressed, weight, EPS, _within_margins(pages))
            if load.timed:
                return [stored]
            rotated = each.rotate(query, compressed[:, None, latent:])
            return [pages[0], scores(stored, pages[1]), scores(*rotated)]

        return call

    (slots, blocks), tokens = _slots(load), load.tokens
    plan = torch.randint(POSITIONS, (tokens,)), slots, rope_table(load, rotary)
    inputs = load.randn(tokens, heads, rotary), load.randn(tokens, latent + rotary, scale=3)
    pages = _pages(load, blocks, 1, [latent, rotary])
    return on_both(prepare, plan, pages, *inputs, load.randn(latent))


def merge(load: Load, heads: int, width: int) -> Trial:
    shape = load.tokens, heads
    parts = [(load.randn(*shape, width), torch.randn(shape) * 2 + 9) for _ in range(2)]
    return of_kernel("merge_attention", *parts)


def encoder_attention(load: Load, heads: int, head_size: int) -> Trial:
    lens = [CHUNK, 36]
    query, key, value = (load.randn(sum(lens), heads, head_size) for _ in range(3))
    return of_kernel("encoder_attention", query, key, value, lens, head_size**-0.5, captured=False)


def dense_attention(
    load: Load, heads: int, kv_heads: int, head_size: int, value_size: int
) -> Trial:
    lens, scale = [load.rows] * load.segments + [CHUNK] * (not load.timed), head_size**-0.5
    shapes = (heads, head_size), (kv_heads, head_size), (kv_heads, value_size)

    def prepare(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor) -> Callable[[], Any]:
        layout = Layout.of(lens, torch.from_numpy if kernels is REFERENCE else DEVICE.upload)
        history = query[:3], key, value, (1, 2), (len(key) - 1, 1), scale
        return lambda: [
            kernels.causal_attention(query, key, value, layout, scale)[0],
            kernels.history_attention(*history)[0],
        ]

    return on_both(prepare, *(load.randn(sum(lens), *shape) for shape in shapes), captured=False)


def attention(load: Load, rows: int, **sizes: Any) -> Trial:
    return _paged(load, [rows] * load.segments, lengths_of(load), True, **sizes)


latent_attention = attention


def eager_attention(load: Load, rows: int, **sizes: Any) -> Trial:
    """GQA takes a chunk of a prompt in the same call."""
    chunk = [] if load.timed or sizes.get("latent") or not sizes["causal"] else [CHUNK]
    lens = lengths_of(load) + [4 * n for n in chunk]
    return _paged(load, [rows] * load.segments + chunk, lens, False, **sizes)


def lengths(load: Load, slack: int, **sizes: Any) -> Trial:
    """A host that waits for the last step needs no slack for it."""
    waits = DEVICE.kernels.ways.of("lengths") == "wait"
    return attention(load, slack=max(0, slack - waits * (load.rows - 1)), **sizes)


def _paged(
    load: Load,
    query_lens: list[int],
    seq_lens: list[int],
    captured: bool,
    *,
    sharded: bool,
    causal: bool = True,
    latent: list[int] | None = None,  # the widths of a head's query and value
    **sizes: Any,
) -> Trial:
    """A window or a block sees its first keys last, so each length must exceed the queries."""
    if sharded and query_lens[0] > 1:  # The call covers only the history, and has no mask.
        sizes |= dict(causal=False, slack=0)
    case = Requests(query_lens, seq_lens, mla=bool(latent), prefix=True, dtype=load.dtype, **sizes)
    case.with_lse |= sharded
    scale, ups = 3 * case.query.shape[-1] ** -0.5, []
    if latent and not sharded:
        shapes = (latent[0], LATENT), (LATENT, latent[1])
        ups = [load.randn(case.heads, *shape, scale=shape[0] ** -0.5) for shape in shapes]
        scale /= 3
    own = [] if causal else _own_keys(case)

    def prepare(kernels: Kernels, plan: Any, ups: list[Tensor], own: list[Tensor]) -> Any:
        paged: PagedAttention
        paged, cache, query, rope = plan
        if case.with_lse:
            return partial(case.run, *plan)
        if latent:
            query = query[..., : latent[0]]
            return partial(paged.absorbed, query, rope, cache, scale, *ups, kernels.by_head)
        if not causal:
            block = kernels.plan_block(paged.span, case.window)
            return partial(block, query, own[0], own[1], cache, scale / 3)
        return partial(paged.into, torch.empty_like(query), query, cache, scale / 3, case.window)

    placed = on_device((ups, own))

    def plan(graph_params: RoleParams) -> Any:
        return prepare(DEVICE.kernels, case.on_device(graph_params.get("target")), *placed)

    return Trial(
        plan,
        lambda: prepare(REFERENCE, case.on_host(), *in_float32((ups, own)))(),
        captured=captured,
        change=partial(case.set_lengths, lengths_of(load, 2)) if causal else None,
    )


def _own_keys(case: Requests) -> list[Tensor]:
    """The keys and values of each request's block of drafts, which end its cache."""
    ends = list(zip(case.table, case.seq_lens, case.query_lens, strict=True))
    return [torch.cat([read_pages(x, row, n)[-size:] for row, n, size in ends]) for x in case.cache]


def _sparse(
    work: Callable[..., Any], load: Load, heads: int, index_heads: int, count: int
) -> Trial:
    lens = [load.rows] * load.segments, lengths_of(load)
    requests = Requests(*lens, heads, mla=True, prefix=True, dtype=load.dtype)
    case = Indexed(requests, index_heads, count)
    return Trial(
        lambda graph_params: partial(case.found, work, graph_params),
        partial(case.expected, work),
        change=partial(requests.set_lengths, lengths_of(load, 2)),
    )


indexer, sparse_attention = partial(_sparse, as_set), partial(_sparse, attend_sharply)
