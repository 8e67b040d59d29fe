"""Paged attention, sharded or with slack, equals plain attention over the same keys."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.engine import BLOCK, DTYPE, EXACT
from vllm_npu_spec.cache.block_tables import CacheGroup
from vllm_npu_spec.cache.context_parallel import Shard
from vllm_npu_spec.cache.metadata import Metadata, Paging
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.paged import merge, merge_pair
from vllm_npu_spec.ops.span import Bounds, KVCache, Layout

HEADS, BLOCKS, SCALE = 2, 3, 0.1  # for each rank and each request


@pytest.fixture(scope="module", autouse=True)
def _open_device():
    get_device().load()
    get_device().open(0)


@dataclass(frozen=True)
class RehearsedShard(Shard):
    """Ranks take turns. Each all-gather is right once every rank has made the one before it."""

    board: dict = field(default_factory=dict)

    def all_gather(self, x, dim):
        parts = self.board.setdefault((x.shape, x.dtype), [torch.zeros_like(x)] * self.size)
        parts[self.rank] = x
        return torch.cat(parts, dim)


def plain(query, key, value):
    mask = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    scores = torch.einsum("qhd,kd->hqk", query.float(), key[:, 0].float()) * SCALE
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return torch.einsum("hqk,kd->qhd", weights, value[:, 0].float())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    starts=st.lists(st.integers(0, 9) | st.integers(0, 2 * BLOCK), min_size=1, max_size=3),
    k=st.integers(0, 7) | st.just(0),
    world=st.integers(1, 8),
    latent=st.booleans(),
    data=st.data(),
)
@torch.inference_mode()
def test_sharded_attention_equals_unsharded(starts, k, world, latent, data):
    device, dtype, queries = get_device(), getattr(torch, DTYPE), k + 1
    torch.manual_seed(len(starts))
    widths = (512, 64) if latent else (64, 64)
    keys, values = ([torch.randn(n + queries, 1, w).to(dtype) for n in starts] for w in widths)
    query = torch.randn(len(starts) * queries, HEADS * world, 576 if latent else 64).to(dtype)
    whole = [torch.cat(pair, -1) for pair in zip(keys, values, strict=True)]
    full_keys, full_values = (whole, keys) if latent else (keys, values)
    expected = torch.cat(list(map(plain, query.split(queries), full_keys, full_values)))

    # Sharded history has no mask to lean on, so it needs exact lengths.
    slack = data.draw(st.integers(0, 8)) if world == 1 or k == 0 else 0
    ahead = [data.draw(st.integers(0, slack)) for _ in starts]
    bounds = np.array(starts) + queries + ahead
    table = device.upload(
        np.arange(1, 1 + len(starts) * BLOCKS, dtype=np.int32).reshape(-1, BLOCKS)
    )
    layout = Layout.of([queries] * len(starts), device.upload)
    ends, start = Bounds(bounds, device.upload(bounds), slack), device.upload(np.array(starts))
    everything = Layout.of([len(key) for key in keys], device.upload)
    batch, group = SimpleNamespace(idx_mapping=slice(None)), CacheGroup(table, None, BLOCK)
    to, board, ranks = device.torch_device, {}, []
    for rank in range(world):
        paging = Paging(BLOCK, 10_000, RehearsedShard(rank, world, board))
        cache = KVCache(*(torch.randn(12, BLOCK, 1, w).to(to, dtype) for w in widths))
        slots = paging.slot_mapping(table, everything.segment, everything.offset)
        device.kernels.write_kv(torch.cat(keys).to(to), torch.cat(values).to(to), cache, slots)
        own = query[:, rank * HEADS : (rank + 1) * HEADS].to(to)
        meta = Metadata.derive(batch, paging, group, layout, start, ends, len(starts), None)
        ranks.append((meta, cache, own[..., :512], own[..., 512:] if latent else None))

    if world == 1:
        meta, cache, own, rope = ranks[0]
        actual = meta.paged(own, cache, SCALE, query_rope=rope)[0].cpu()
    else:
        for _ in range(3):
            parts = [m.shard.attend(m.paged, m.keyless, q, r, c, SCALE) for m, c, q, r in ranks]
        actual, lse = (torch.cat(each, 1).cpu() for each in zip(*parts, strict=True))
        if ranks[0][0].history_only:
            new = (torch.cat([x[-queries:] for x in each]) for each in (full_keys, full_values))
            actual, _ = merge_pair(
                (actual, lse), Kernels().causal_attention(query, *new, layout, SCALE)
            )
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=1e-4 if EXACT else 0.06)


@pytest.mark.parametrize("no_keys", [torch.inf, -torch.inf, torch.nan])
def test_a_part_without_keys_has_no_weight(no_keys):
    outs = torch.tensor([2.0, torch.nan, 8.0]).view(3, 1, 1, 1)
    lses = torch.tensor([2.0, 1.0, 1.0]).log().view(3, 1, 1)
    lses[1] = no_keys
    out, lse = merge(outs, lses)
    assert (float(out), float(lse.exp())) == pytest.approx((4.0, 3.0))
