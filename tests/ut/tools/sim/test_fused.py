"""The fused kernels against the plain ones that they join, and their limits."""

import pytest
import torch
import torch_npu as npu
from torch.testing import assert_close

from vllm_npu_spec.tools.sim.errors import LimitError

X, ROPE = torch.ones(2, 32), torch.ones(1, 1, 2, 64)
WEIGHT = torch.ones(2, 32, 8, dtype=torch.int8)


def angles(tokens):
    turn = torch.rand(tokens, 32) * 6
    return turn, turn.cos().repeat(1, 2), turn.sin().repeat(1, 2)


def turned(x, turn):
    """Pairs as complex numbers, with the real parts first."""
    pairs = torch.view_as_complex(x.unflatten(-1, (32, 2)).contiguous()) * (1j * turn).exp()
    return torch.cat([pairs.real, pairs.imag], -1)


def store(kv, index, cos=ROPE, sin=ROPE, gamma=None, blocks=2):
    caches = [torch.zeros(blocks, 16, 1, width) for width in (64, 512)]
    gamma = torch.ones(512) if gamma is None else gamma
    npu.npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, *caches, cache_mode="PA")
    return [cache.flatten(0, 2) for cache in caches]


def gate_up(x, weight, scale, steps, counts):
    return npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [weight], [scale], steps, torch.tensor(counts), group_list_type=1
    )


def test_interleaved_rope_puts_the_even_elements_first():
    x, (turn, cos, sin) = torch.randn(3, 2, 1, 64), angles(3)
    out = npu.npu_interleave_rope(x, cos[:, None, None], sin[:, None, None])
    assert_close(out, turned(x, turn[:, None, None]))


def test_the_latent_write_normalises_rotates_and_skips_index_minus_one():
    kv, gamma, (turn, cos, sin) = torch.randn(3, 576), torch.randn(512), angles(3)
    index = torch.tensor([17, -1, 2])
    keys, latents = store(kv[None, None], index, cos[None, None], sin[None, None], gamma)
    assert_close(keys[[17, 2]], turned(kv[:, 512:], turn)[::2])
    assert_close(latents[[17, 2]], npu.npu_rms_norm(kv[::2, :512], gamma, 1e-5)[0])
    assert keys.any(1).sum() == latents.any(1).sum() == 2


def test_the_matmul_by_head_returns_tokens_first():
    x, weight = torch.randn(3, 2, 16), torch.randn(2, 16, 32)
    expected = torch.einsum("tbk,bkn->tbn", x, weight)
    assert_close(npu.npu_transpose_batchmatmul(x, weight, perm_x1=[1, 0, 2]), expected)
    assert_close(npu.npu_transpose_batchmatmul(x.transpose(0, 1), weight), expected)


def test_the_merge_equals_attention_over_all_keys():
    scores, values = torch.randn(3, 10), torch.randn(10, 8)
    parts = list(zip(scores.split([3, 7], 1), values.split([3, 7]), strict=True))
    lses, outs = [s.logsumexp(1) for s, _ in parts], [s.softmax(1) @ v for s, v in parts]
    expected = scores.softmax(1) @ values, scores.logsumexp(1)
    assert_close(npu.npu_attention_update(lses, outs, 1), expected)


def test_the_norms_quantize_as_the_plain_operators_do():
    x, residual, gamma = torch.randn(3, 32), torch.randn(3, 32), torch.randn(32)
    normed, _, total = npu.npu_add_rms_norm(x, residual, gamma)
    scale, offset = torch.full((32,), 0.03), torch.full((32,), 5, dtype=torch.int32)
    rows, _, out = npu.npu_add_rms_norm_quant(x, residual, gamma, scale, offset)
    assert_close((rows, out), (npu.npu_quantize(normed, scale, offset, torch.qint8, -1), total))
    rows, _, out, steps, _ = npu.npu_add_rms_norm_dynamic_quant(x, residual, gamma)
    assert_close((rows, steps, out), (*npu.npu_dynamic_quant(normed), total))


def test_the_matmul_with_swiglu_leaves_the_rows_past_its_groups_unset():
    x, weight = (torch.randint(-128, 128, s, dtype=torch.int8) for s in ((4, 32), (2, 32, 8)))
    scale, steps, experts = torch.rand(2, 8) / 100, torch.rand(4) / 100, [0, 1, 1]
    rows, out_steps = gate_up(x, weight, scale, steps, [1, 2])
    y = torch.einsum("tk,tkn->tn", x[:3].float(), weight[experts].float()) * scale[experts]
    expected = npu.npu_dynamic_quant(npu.npu_swiglu(y * steps[:3, None]))
    assert_close((rows[:3], out_steps[:3]), expected)
    assert out_steps[3].isnan()


def test_unpermute_reads_no_row_of_weight_zero():
    rows, places = torch.tensor([[torch.nan], [3.0]]), torch.tensor([0, 1]).int()
    assert npu.npu_moe_token_unpermute(rows, places, torch.tensor([[0.0, 2.0]])).item() == 6


def _static(dtype, scale):
    return npu.npu_add_rms_norm_quant(X.to(dtype), X.to(dtype), X[0].to(dtype), scale, None)


def _by_head(batch, k):
    x, weight = torch.ones(1, batch, k), torch.ones(batch, k, 16)
    return npu.npu_transpose_batchmatmul(x, weight, perm_x1=[1, 0, 2])


def _wide(n):
    weight = torch.ones(2, 32, n, dtype=torch.int8)
    return gate_up(X.char(), weight, torch.ones(2, n), X[:, 0], [1, 1])


KV, SPREAD = torch.ones(1, 1, 2, 576), ROPE.transpose(0, 2)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("contiguous", lambda: npu.npu_interleave_rope(KV[..., :64], ROPE, ROPE)),
        ("N, S, 64", lambda: npu.npu_interleave_rope(KV, ROPE, ROPE)),
        ("int64", lambda: store(KV, torch.tensor([0, 1]).int())),
        ("unique", lambda: store(KV, torch.tensor([3, 3]))),
        ("out of range", lambda: store(KV, torch.tensor([0, -2]))),
        (
            "each sequence",
            lambda: store(KV.transpose(0, 2), torch.arange(2), SPREAD, SPREAD, None, 1),
        ),
        ("multiples of 16", lambda: _by_head(2, 8)),
        ("below 65536", lambda: _by_head(128, 512)),
        ("float32", lambda: npu.npu_attention_update([X[:, 0].half()], [X], 1)),
        ("multiple of 8", lambda: npu.npu_attention_update([X[:, 0]], [X[:, :4]], 1)),
        ("bfloat16", lambda: _static(torch.bfloat16, X[0])),
        ("gamma's shape", lambda: _static(torch.float16, X[0, :1])),
        ("two dimensions", lambda: npu.npu_add_rms_norm_dynamic_quant(X[0], X[0], X[0])),
        ("four times their size", lambda: gate_up(X.char(), WEIGHT.int(), X, X[:, 0], [1, 1])),
        ("leaves cores idle", lambda: npu.npu_grouped_matmul([X] * 3, [X.T] * 3, group_type=-1)),
        ("Atlas A2 or A3", lambda: npu.npu_chunk_gated_delta_rule(*[X[None]] * 3)),
        ("10240", lambda: _wide(10242)),
        ("float32", lambda: gate_up(X.char(), WEIGHT, X[:, :8].half(), X[:, 0], [1, 1])),
        ("does not fit", lambda: gate_up(X.char(), WEIGHT, X[:, :8], X[:, 0], [1, 2])),
    ],
)
def test_limits(message, call):
    with pytest.raises(LimitError, match=message):
        call()
