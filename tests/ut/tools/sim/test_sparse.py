"""The indexer and sparse attention against their formulas, token by token, and their limits."""

import pytest
import torch
import torch_npu as npu
from torch.testing import assert_close

from vllm_npu_spec.tools.sim.errors import LimitError

TABLE = torch.tensor([[3, 1], [2, 0]], dtype=torch.int32)
ENDS, KV_LENS = torch.tensor([2, 5], dtype=torch.int32), torch.tensor([20, 3], dtype=torch.int32)
TOKENS = [(0, 19), (0, 20), (1, 1), (1, 2), (1, 3)]  # each one's request, and the keys that it sees
PAGED = dict(block_table=TABLE, actual_seq_lengths_query=ENDS, layout_query="TND")


def keys_of(pages, request):
    return pages[TABLE[request]].flatten(0, 2)


def index(query, pages, weights, count=4):
    options = dict(actual_seq_lengths_key=KV_LENS, layout_key="PA_BSND", sparse_count=count)
    return npu.npu_lightning_indexer(query, pages, weights, **PAGED, **options)[0]


def attend(indices, heads=2, **changes):
    query, pages = torch.randn(5, heads, 576), torch.randn(4, 16, 1, 576)
    query_latent, query_rope, latents, ropes = (
        part.contiguous() for x in (query, pages) for part in x.split(512, -1)
    )
    options = dict(actual_seq_lengths_kv=KV_LENS, layout_kv="PA_BSND", attention_mode=2)
    options |= dict(query_rope=query_rope, key_rope=ropes) | changes
    indices = torch.tensor(indices, dtype=torch.int32)[:, None]
    tensors = query_latent, latents, latents, indices
    return npu.npu_sparse_flash_attention(*tensors, 0.1, **PAGED, **options)[0], query, pages


def test_the_indexer_ranks_the_visible_keys_and_pads_with_minus_one():
    query, pages, weights = torch.randn(5, 32, 128), torch.randn(4, 16, 1, 128), torch.randn(5, 32)
    found = index(query, pages, weights)
    for token, (request, seen) in enumerate(TOKENS):
        scores = [weights[token] @ (query[token] @ key).relu() for key in keys_of(pages, request)]
        best = sorted(range(seen), key=scores.__getitem__, reverse=True)
        assert found[token, 0].tolist() == [*best, -1, -1, -1][:4]


def test_attention_reads_the_selected_keys_that_are_not_in_the_future():
    indices = [[17, 19, 2], [19, 0, -1], [0, -1, -1], [1, 0, -1], [2, -1, -1]]
    out, query, pages = attend(indices)
    for token, (request, seen) in enumerate(TOKENS):
        keys = keys_of(pages, request)[[i for i in indices[token] if 0 <= i < seen]]
        assert_close(out[token], (query[token] @ keys.T * 0.1).softmax(-1) @ keys[:, :512])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attend([[-1, 0]] * 5), "must come first"),
        (lambda: attend([[0]] * 5, heads=3), "power of two"),
        (lambda: attend([[0]] * 5, attention_mode=0), "attention_mode"),
        (lambda: attend([[0]] * 5, actual_seq_lengths_kv=KV_LENS.long()), "int32"),
        (lambda: attend([[0]] * 5, actual_seq_lengths_kv=KV_LENS + 20), "exceeds the block table"),
        (lambda: index(*map(torch.ones, [(5, 65, 128), (4, 16, 1, 128), (5, 65)])), "64 heads"),
        (lambda: index(*map(torch.ones, [(5, 1, 128), (4, 16, 1, 128), (5, 1)]), 2049), "count"),
    ],
)
def test_limits(call, message):
    with pytest.raises(LimitError, match=message):
        call()
