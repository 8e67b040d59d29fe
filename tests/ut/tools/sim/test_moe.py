"""The expert kernels against per-token loops, and their limits."""

import pytest
import torch
import torch_npu as npu
from torch.testing import assert_close

from vllm_npu_spec.tools.sim.errors import LimitError

IDS = torch.tensor([[0, 3], [2, 1], [3, 2]], dtype=torch.int32)
X, W = torch.ones(3, 8), torch.ones(2, 8, 4)


def route(x, ids=IDS, experts=(0, 4), **options):
    return npu.npu_moe_init_routing_v2(
        x,
        ids,
        active_num=ids.numel(),
        expert_num=4,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=experts,
        **options,
    )


def multiply(x, weight, counts, **options):
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1} | options
    return npu.npu_grouped_matmul([x], [weight], group_list=torch.as_tensor(counts), **options)[0]


def test_softmax_gating_does_not_renormalise():
    weights, ids, _ = npu.npu_moe_gating_top_k_softmax(torch.tensor([[1.0, 4, 2, 3]]).log(), k=2)
    assert (ids.dtype, ids.tolist()) == (torch.int32, [[1, 3]])
    assert_close(weights, torch.tensor([[0.4, 0.3]]))


@pytest.mark.parametrize(
    ("select_mode", "bias", "ids", "weights"),
    [(0, 0, [0, 2], [1.8, 0.4]), (1, 0, [4, 3], [1.2, 1.0]), (1, 0.45, [5, 4], [0.88, 1.32])],
)
def test_grouped_gating_uses_the_bias_only_to_choose(select_mode, bias, ids, weights):
    out = npu.npu_moe_gating_top_k(
        torch.tensor([[0.9, 0.1, 0.2, 0.55, 0.66, 0.44]]).logit(),
        2,
        bias=torch.tensor([0.0, 0, 0, 0, 0, bias]),
        group_count=2,
        group_select_mode=select_mode,
        norm_type=1,
        routed_scaling_factor=2.2,
    )
    assert out[1].tolist() == [ids]
    assert_close(out[0], torch.tensor([weights]))


@pytest.mark.parametrize("experts", [(0, 4), (2, 4)])
def test_routing_matmul_and_unpermute_make_an_expert_layer(experts):
    x, weight, probs = torch.randn(3, 8), torch.randn(4, 5, 8), torch.rand(3, 2)
    probs *= experts[0] <= IDS
    rows, row_idx, counts, _ = route(x, experts=experts)
    y = multiply(rows, weight[experts[0] :].mT, counts)
    assert torch.equal(row_idx < 0, IDS.flatten() < experts[0])
    assert rows[counts.sum() :].isnan().all() and y[counts.sum() :].isnan().all()
    expected = [sum(probs[t, j] * weight[IDS[t, j]] @ x[t] for j in range(2)) for t in range(3)]
    assert_close(npu.npu_moe_token_unpermute(y, row_idx.abs(), probs), torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_experts(dtype):
    x, scale = torch.randn(3, 8).to(dtype), torch.rand(4, 5).to(dtype)
    weight = torch.randint(-128, 128, (4, 8, 5), dtype=torch.int8)
    rows, row_idx, counts, scales = route(x, quant_mode=1)
    options = {"scale": [scale], "per_token_scale": [scales], "output_dtype": dtype}
    y = multiply(rows, weight, counts.cumsum(0), group_list_type=0, **options)
    q, token_scale = npu.npu_dynamic_quant(x)
    expected = torch.einsum("tk,tjkn->tjn", q.double(), weight[IDS].double()) * scale[IDS]
    assert_close(y[row_idx], (expected * token_scale[:, None, None]).flatten(0, 1).to(dtype))


def _int8(dtype):
    return multiply(X.char(), W.char(), [1, 2], scale=[W[:, 0]], output_dtype=dtype)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("k must be", lambda: npu.npu_moe_gating_top_k_softmax(X, k=9)),
        ("more than 2", lambda: npu.npu_moe_gating_top_k(X, 1, group_count=4)),
        ("renorm", lambda: npu.npu_moe_gating_top_k(X, 1, renorm=1)),
        ("one dtype", lambda: npu.npu_moe_gating_top_k(X.half(), 1, bias=X[0])),
        ("int32", lambda: route(X, IDS.long())),
        ("expert id", lambda: route(X, IDS + 1)),
        ("2 to 1024", lambda: multiply(X, W[:1], [3])),
        ("int64", lambda: multiply(X, W, IDS[0])),
        ("does not fit", lambda: multiply(X, W, [2, 2])),
        ("bfloat16 scale", lambda: _int8(torch.bfloat16)),
        ("out of range", lambda: npu.npu_moe_token_unpermute(X, IDS[:, 0] - 1)),
        ("unique", lambda: npu.npu_moe_token_unpermute(X, IDS[:, 0] // 2)),
    ],
)
def test_limits(message, call):
    with pytest.raises(LimitError, match=message):
        call()
