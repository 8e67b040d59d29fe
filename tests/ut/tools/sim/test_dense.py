"""The KV write, norms, activation, rope and int8 kernels against references, and their limits."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu as npu
from torch.testing import assert_close

from vllm_npu_spec.tools.sim.errors import LimitError

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
X, Q = torch.ones(2, 64), torch.ones(2, 2, dtype=torch.int8)


def scatter(slots, cache_mode="Norm"):
    key, value = torch.randn(3, 1, 512), torch.randn(3, 1, 64)
    caches = torch.zeros(2, 16, 1, 512), torch.zeros(2, 16, 1, 64)
    npu.npu_scatter_pa_kv_cache(key, value, *caches, torch.tensor(slots), cache_mode=cache_mode)
    return zip((key, value), caches, strict=True)


def test_the_kv_write_skips_negative_slots():
    for new, cache in scatter([17, -1, 2]):
        expected = torch.zeros_like(cache)
        expected[1, 1], expected[0, 2] = new[0], new[2]
        assert torch.equal(cache, expected)


@DTYPES
def test_norms_and_swiglu(dtype):
    x, y, gamma = (torch.randn(*shape).to(dtype) for shape in ((3, 64), (3, 64), (64,)))
    wide, total = x.double(), x.double() + y
    norm = F.rms_norm(wide, [64], gamma.double(), 1e-6)
    assert_close(npu.npu_rms_norm(x, gamma)[0], norm.to(dtype))
    out, _, residual = npu.npu_add_rms_norm(x, y, gamma, 0.5)
    assert_close(out, F.rms_norm(total, [64], gamma.double(), 0.5).to(dtype))
    assert_close(residual, total.to(dtype))
    assert_close(
        npu.npu_swiglu(x), (wide[:, :32] * wide[:, :32].sigmoid() * wide[:, 32:]).to(dtype)
    )


@DTYPES
@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rope_turns_pairs_as_complex_numbers(dtype, mode):
    angles, positions = torch.rand(9, 16) * 6, torch.tensor([8, 0, 3])
    cache = torch.cat([angles.cos(), angles.sin()], -1).to(dtype)
    inputs = torch.randn(3, 192).to(dtype).split([128, 64], -1)
    pairs = torch.arange(32).view(2, 16) if mode == "half" else torch.arange(32).view(16, 2).T
    outputs = npu.npu_mrope(
        positions, *inputs, cache, 64, mrope_section=[0, 0, 0], rotary_mode=mode
    )
    turn = torch.complex(*cache[positions, None].double().chunk(2, -1))
    for x, out in zip(inputs, outputs, strict=True):
        heads = x.double().reshape(3, -1, 64)
        turned = torch.complex(heads[..., pairs[0]], heads[..., pairs[1]]) * turn
        heads[..., pairs[0]], heads[..., pairs[1]] = turned.real, turned.imag
        assert_close(out, heads.flatten(1).to(dtype))


def test_dynamic_quant():
    q, scale = npu.npu_dynamic_quant(torch.tensor([[254.0, -100.8], [0, 0]]))
    assert (q.dtype, q.tolist(), scale.tolist()) == (torch.int8, [[127, -50], [0, 0]], [2, 0])


def test_quantize():
    x, scales, zeros = torch.tensor([[1.1, 300]]), torch.tensor([4.0, 2]), torch.tensor([1.0, -30])
    assert npu.npu_quantize(x, scales, zeros, torch.qint8, -1, False).tolist() == [[5, 127]]
    assert npu.npu_quantize(x, scales, zeros, torch.qint8).tolist() == [[1, 120]]


@DTYPES
def test_quant_matmul(dtype):
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((3, 64), (64, 5)))
    scale, token, bias = torch.rand(5) / 1e4, torch.rand(3), torch.randn(5)
    exact = x.long() @ w.long()
    out = npu.npu_quant_matmul(x, w, scale, pertoken_scale=token, bias=bias, output_dtype=dtype)
    assert_close(out, (exact * scale.double() * token[:, None] + bias).to(dtype))
    out = npu.npu_quant_matmul(x, w, scale, bias=torch.full([5], 900).int(), output_dtype=dtype)
    assert_close(out, ((exact + 900) * scale.double()).to(dtype))
    assert npu.npu_quant_matmul(x, w, scale).dtype == torch.int8


def test_fractal_nz_needs_internal_formats(monkeypatch):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", False)
    with pytest.raises(LimitError, match="allow_internal_format"):
        npu.npu_format_cast(Q, 29)
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    assert torch.equal(npu.npu_format_cast(Q, 29), Q)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("unique", lambda: scatter([1, 1, 2])),
        ("outside the cache", lambda: scatter([0, 1, 32])),
        ("one slot for each", lambda: scatter([0, 1])),
        ("another layout", lambda: scatter([0, 1, 2], "PA_NZ")),
        ("gamma needs", lambda: npu.npu_rms_norm(X.half(), X[0].bfloat16())),
        ("one dtype", lambda: npu.npu_add_rms_norm(X.half(), X.half(), X[0])),
        ("empty", lambda: npu.npu_add_rms_norm(X[:0], X[:0], X[0])),
        ("empty", lambda: npu.npu_swiglu(X[:0])),
        ("multiples of 32", lambda: npu.npu_mrope(Q[0].long(), X, X, X[:, :16], 16)),
        ("outside the cache", lambda: npu.npu_mrope(Q[0].long() + 1, X, X, X, 64)),
        ("one dtype", lambda: npu.npu_mrope(Q[0].long(), X.half(), X.half(), X, 64)),
        ("rotary_mode", lambda: npu.npu_mrope(Q[0].long(), X, X, X, 64, rotary_mode="interleaved")),
        ("two dimensions", lambda: npu.npu_dynamic_quant(X[0])),
        ("qint8", lambda: npu.npu_quantize(X, X[0], None, torch.int8)),
        ("one dtype", lambda: npu.npu_quantize(X.half(), X[0], None, torch.qint8, -1, False)),
        ("scale must be float32", lambda: npu.npu_quant_matmul(Q, Q, Q[0].half())),
        ("output_dtype", lambda: npu.npu_quant_matmul(Q, Q, X[:, 0], pertoken_scale=X[:, 0])),
    ],
)
def test_limits(message, call):
    with pytest.raises(LimitError, match=message):
        call()
