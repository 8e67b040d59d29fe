"""Fused attention against a row-by-row reference, and its limits."""

from itertools import accumulate

import pytest
import torch
import torch_npu

from vllm_npu_spec.tools.sim.errors import LimitError

attention = torch_npu.npu_fused_infer_attention_score_v2
MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
Q_LENS, KV_LENS, TABLE = [3, 1, 5], [140, 7, 5], [[3, 1], [2, 0], [4, 0]]


def reference(q, keys, values, q_lens, causal=True, window=10**6):
    """q [T, N, D]; keys and values hold one [S, Nkv, D] for each request."""
    outs, lses, rows = [], [], iter(q.double())
    for count, k, v in zip(q_lens, keys, values, strict=True):
        k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        for end in range(len(k) - count + 1, len(k) + 1):
            seen = slice(max(end - window, 0), end) if causal else slice(None)
            scores = torch.einsum("nd,snd->ns", next(rows), k[seen]) * 0.1
            outs.append(torch.einsum("ns,snd->nd", scores.softmax(-1), v[seen]))
            lses.append(scores.logsumexp(-1, keepdim=True))
    return torch.stack(outs).to(q.dtype), torch.stack(lses).float()


def requests(cache):
    """From [blocks, 128, Nkv, D]."""
    return [cache[ids].flatten(0, 1)[:n] for ids, n in zip(TABLE, KV_LENS, strict=True)]


def paged(dtype=torch.float32, heads=4, kv_heads=2, size=64, **changes):
    return {
        "query": torch.randn(sum(Q_LENS), heads, size).to(dtype),
        "key": torch.randn(5, 128, kv_heads * size).to(dtype),
        "value": torch.randn(5, 128, kv_heads * size).to(dtype),
        "atten_mask": MASK,
        "actual_seq_qlen": list(accumulate(Q_LENS)),
        "actual_seq_kvlen": KV_LENS,
        "block_table": torch.tensor(TABLE, dtype=torch.int32),
        "num_query_heads": heads,
        "num_key_value_heads": kv_heads,
        "softmax_scale": 0.1,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": 128,
        "return_softmax_lse": True,
    } | changes


def latent(heads=4, **changes):
    cache = torch.randn(5, 1, 128, 512)
    ropes = {"query_rope": torch.randn(9, heads, 64), "key_rope": torch.randn(5, 1, 128, 64)}
    return paged(heads=heads, kv_heads=1, size=512, key=cache, value=cache, **ropes) | changes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("mode", "meaning"),
    [
        ({}, {}),
        ({"sparse_mode": 0, "atten_mask": None}, {"causal": False}),
        ({"sparse_mode": 4, "pre_tokens": 3, "next_tokens": 0}, {"window": 4}),
    ],
    ids=["causal", "unmasked", "window"],
)
def test_paged_gqa(dtype, mode, meaning):
    call = paged(dtype, **mode)
    keys, values = (requests(call[name].view(5, 128, 2, 64)) for name in ("key", "value"))
    expected = reference(call["query"], keys, values, Q_LENS, **meaning)
    torch.testing.assert_close(attention(**call), expected)
    out = [torch.empty_like(part) for part in expected]
    attention.out(**call, out=out)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("split_rope", [False, True])
def test_unpaged_mla_prefill(split_rope):
    q, k, v = torch.randn(302, 2, 192), torch.randn(310, 2, 192), torch.randn(310, 2, 128)
    call = paged(heads=2, query=q, key=k, value=v, block_table=None, block_size=0)
    call |= {"actual_seq_qlen": [2, 302], "actual_seq_kvlen": [6, 310]}
    if split_rope:
        for name, x in (("query", q), ("key", k)):
            call[name], call[f"{name}_rope"] = (part.contiguous() for part in x.split(128, -1))
    expected = reference(q, k.split([6, 304]), v.split([6, 304]), [2, 300])
    torch.testing.assert_close(attention(**call), expected)


def test_mla_decode():
    call = latent()
    q = torch.cat([call["query"], call["query_rope"]], -1)
    keys = requests(torch.cat([call["key"], call["key_rope"]], -1).transpose(1, 2))
    expected = reference(q, keys, [key[..., :512] for key in keys], Q_LENS)
    torch.testing.assert_close(attention(**call), expected)
    by_head = attention(**call | {"input_layout": "TND_NTD"})[0]
    torch.testing.assert_close(by_head, expected[0].transpose(0, 1))


def test_an_empty_kv_gives_zeros_and_infinite_lse():
    out, lse = attention(**paged(actual_seq_kvlen=[140, 0, 5]))
    assert not out[3].any() and lse[3].isposinf().all() and lse[4:].isfinite().all()


def test_a_nan_value_spreads_only_from_inside_the_kv_length():
    call = paged()
    call["value"][4, 5] = torch.nan
    assert attention(**call)[0].isfinite().all()
    call["value"][4, 4] = torch.nan  # hidden from all but the last row
    assert attention(**call)[0][4:].isnan().all()


def test_shared_blocks_need_the_switch(monkeypatch):
    call = paged(actual_seq_kvlen=[140, 140, 140])
    monkeypatch.delenv("NPU_SIM_SHARED_BLOCKS", raising=False)
    with pytest.raises(LimitError, match="add up to 6 blocks"):
        attention(**call)
    monkeypatch.setenv("NPU_SIM_SHARED_BLOCKS", "1")
    assert attention(**call)[0].isfinite().all()


@pytest.mark.parametrize(
    ("message", "make", "changes"),
    [
        ("one dtype", paged, {"dtype": torch.float64}),
        ("one dtype", paged, {"query": torch.zeros(9, 4, 64).half()}),
        ("contiguous", paged, {"query": torch.zeros(9, 4, 128)[..., :64]}),
        ("head size 40", paged, {"size": 40}),
        ("head size 32", paged, {"size": 32, "kv_heads": 4}),
        ("head size 192", paged, {"size": 192}),
        ("head size 272", paged, {"size": 272}),
        ("256 heads", paged, {"heads": 264, "kv_heads": 8}),
        ("group ratio", paged, {"heads": 130}),
        ("must divide", paged, {"heads": 5}),
        ("block_size 64", paged, {"block_size": 64}),
        ("end at T", paged, {"actual_seq_qlen": [3, 4, 8]}),
        ("cumulative", paged, {"actual_seq_qlen": [3, 1, 9]}),
        ("differ in length", paged, {"actual_seq_qlen": [0, 3, 4, 9]}),
        ("too narrow", paged, {"actual_seq_kvlen": [257, 7, 5]}),
        ("int32", paged, {"block_table": torch.tensor(TABLE)}),
        ("per block_table row", paged, {"block_table": torch.zeros(4, 2).int()}),
        ("outside the cache", paged, {"block_table": torch.full((3, 2), 5).int()}),
        ("2048", paged, {"atten_mask": None}),
        ("above the diagonal", paged, {"atten_mask": 1 - MASK}),
        ("no mask", paged, {"sparse_mode": 0}),
        ("only the layouts", paged, {"input_layout": "BSH"}),
        ("does not model inner_precise", paged, {"inner_precise": 1}),
        ("128 heads", latent, {"heads": 3}),
        ("go together", latent, {"key_rope": None}),
    ],
)
def test_limits(message, make, changes):
    with pytest.raises(LimitError, match=message):
        attention(**make(**changes))
