"""Each CUDA kernel beside the reference: under TRITON_INTERPRET=1 on the CPU, or else on a GPU."""

import os
from dataclasses import replace

import pytest
import torch

from tests.helpers.cuda_interpreted.inputs import layout_of, paged
from tests.helpers.sampling import assert_samples_as_the_reference
from vllm_npu_spec.devices.cuda.kernels import CudaKernels
from vllm_npu_spec.ops.graph_params import GraphParams, Workspace
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.span import KVCache

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter's `tl.dot` takes bfloat16 for integers.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
REFERENCE, CUDA = Kernels(), CudaKernels(processors=1)

# NumPy, in the interpreter, warns of masked rows and of the logarithm of an empty sum.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def randn(*shape, dtype):
    """A slice of a wider tensor, as a part of a fused projection is."""
    return torch.randn(*shape[:-1], shape[-1] + 8).to(DEVICE, dtype)[..., 8:]


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


PAGED = {
    "decode": dict(lens=[1, 1], seq_lens=[70, 1], heads=4, kv_heads=2),
    "verify": dict(lens=[4, 4], seq_lens=[131, 4], heads=4, kv_heads=2),
    "odd_head": dict(lens=[3], seq_lens=[40], widths=(24, 24), page=32),
    "narrow_values": dict(lens=[2], seq_lens=[20], widths=(32, 16)),
    "window": dict(lens=[4, 2], seq_lens=[150, 5], window=70),
    "padding": dict(lens=[2, 2], seq_lens=[0, 18]),
    "non_causal": dict(lens=[4, 4, 4], seq_lens=[70, 0, 2], causal=False),
    "mla": dict(lens=[4, 1], seq_lens=[90, 7], widths=(48, 8), mla=True),
    "mla_non_causal": dict(lens=[2, 2], seq_lens=[0, 66], widths=(32, 16), mla=True, causal=False),
}
PREFILLS = {
    "mixed": dict(lens=[1, 45, 4, 23], seq_lens=[9, 70, 33, 23], heads=3),
    "window": dict(lens=[40], seq_lens=[75], window=3),
}


def paged_call(
    dtype, lens, seq_lens, heads=2, kv_heads=1, widths=(16, 16), mla=False, window=None, **more
):
    span, cache = paged(lens, seq_lens, kv_heads, widths, dtype, DEVICE, **more)
    query = randn(heads, sum(lens), widths[0], dtype=dtype).transpose(0, 1)
    rope = randn(sum(lens), heads, widths[1], dtype=dtype) if mla else None
    return span, (query, cache, 0.3), dict(query_rope=rope, window=window)


def check_paged(case, processors, dtype):
    """float32 asks for the log-sum-exp. The others do not, so vLLM's kernel serves where it can."""
    span, args, options = paged_call(dtype, **case)
    expected = REFERENCE.plan_attention(span)(*args, **options)
    attend = CudaKernels(processors).plan_attention(span)
    out, lse = attend(*args, **options, with_lse=dtype == torch.float32)
    assert_close(out, expected[0], dtype)
    if dtype == torch.float32:
        assert_close(lse, expected[1], dtype)


@pytest.mark.parametrize("processors", [1, 8], ids=["whole", "split"])
@pytest.mark.parametrize("case", PAGED)
def test_paged_decode(case, processors, dtype):
    check_paged(PAGED[case], processors, dtype)


@pytest.mark.parametrize("case", PREFILLS)
def test_paged_prefill(case, dtype):
    check_paged(PREFILLS[case], 1, dtype)


@pytest.mark.parametrize("with_lse", [False, True])
def test_a_small_verification_splits_into_the_workspace(with_lse):
    span, args, _ = paged_call(torch.float16, [4], [100])
    params = GraphParams(Workspace())
    attend = CudaKernels(2).plan_attention(replace(span, graph_params=params))
    attend(*args, with_lse=with_lse)
    held = sum(tensor.nbytes for tensor in params.workspace._tensors.values())
    assert held == sum(scratch.nbytes for scratch in params.tasks) > 0
    assert all(scratch.any() for scratch in params.tasks)

    for scratch in params.tasks:
        scratch.fill_(torch.nan)
    span.seq_lens.fill_(5)  # The plan holds no lengths, and needs no clean scratch.
    expected = REFERENCE.plan_attention(span)(*args)[0]
    assert_close(attend(*args, with_lse=with_lse)[0], expected, torch.float16)


@pytest.mark.parametrize(
    ("processors", "lens"), [(1, [3, 70, 1]), (8, [2, 3])], ids=["whole", "split"]
)
def test_attention_without_a_cache(processors, lens, dtype):
    kernels, tokens = CudaKernels(processors), sum(lens)
    query, key = randn(tokens, 2, 24, dtype=dtype), randn(74, 1, 24, dtype=dtype)
    value = randn(74, 1, 16, dtype=dtype)
    args = query, key[:tokens], value[:tokens], layout_of(lens, DEVICE), 0.2
    assert_close(kernels.causal_attention(*args), REFERENCE.causal_attention(*args), dtype)
    args = query[:35], key, value, 0.2
    assert_close(kernels.full_attention(*args), REFERENCE.full_attention(*args), dtype)


@pytest.mark.parametrize(("heads", "widths"), [(3, (24, 24)), (1, (1040, 8))])
def test_write_kv(heads, widths, dtype):
    expected = KVCache(*(randn(3, 16, heads, w, dtype=dtype).contiguous() for w in widths))
    actual = KVCache(*(pages.clone() for pages in expected))
    key, value = (randn(4, heads, width, dtype=dtype) for width in widths)
    for x in (key, value):
        x[2, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    slots = torch.tensor([17, -1, 0, 47], dtype=torch.int32, device=DEVICE)
    REFERENCE.write_kv(key, value, expected, slots)
    CUDA.write_kv(key, value, actual, slots)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kernel", ["vllm", "own", "mla", "no cache"])
def test_an_overflow_in_the_last_token_spares_those_before_it(kernel):
    widths = (32, 16) if kernel == "mla" else (16, 16)
    span, args, options = paged_call(torch.float16, [4], [4], widths=widths, mla=kernel == "mla")
    query, cache, scale = args
    key, value = (randn(4, 1, width, dtype=torch.float16) for width in widths)
    slots = (span.block_table[0, 0] * 16 + torch.arange(4, device=DEVICE)).int()

    def attend():
        if kernel == "no cache":
            return CUDA.causal_attention(query, key, value, span.layout, scale)[0]
        CUDA.write_kv(key, value, cache, slots)
        return CUDA.plan_attention(span)(*args, **options, with_lse=kernel == "own")[0]

    clean = attend()
    key[3] = value[3] = torch.nan
    spoilt = attend()
    assert torch.equal(spoilt[:3], clean[:3]) and spoilt[3].isnan().all()


@pytest.mark.parametrize("shape", [(3, 72), (2, 3, 16), (40,)], ids=str)
def test_norms(shape, dtype):
    x, residual = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype).contiguous()
    weight, before = randn(shape[-1], dtype=dtype), (x.clone(), residual.clone())
    assert_close(CUDA.rms_norm(x, weight, 0.1), REFERENCE.rms_norm(x, weight, 0.1), dtype)
    args = x, residual, weight, 0.1
    assert_close(CUDA.add_rms_norm(*args), REFERENCE.add_rms_norm(*args), dtype)
    torch.testing.assert_close((x, residual), before, atol=0, rtol=0)


def test_swiglu(dtype):
    x = randn(3, 2 * 1100, dtype=dtype)
    assert_close(CUDA.swiglu(x), REFERENCE.swiglu(x), dtype)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize(("heads", "head", "rotary"), [(3, 24, 12), (40, 64, 64)])
def test_rope(heads, head, rotary, neox, dtype):
    qkv = randn(3, (heads + 2) * head, dtype=dtype)
    query, key, value = qkv.split([heads * head, head, head], -1)
    table, untouched = randn(9, rotary, dtype=dtype).sin(), value.clone()
    args = torch.tensor([8, 0, 3], device=DEVICE), query, key, table, head, neox
    expected = REFERENCE.rope(*args)
    assert_close(CUDA.rope(*args), expected, dtype)
    assert torch.equal(value, untouched)


@pytest.mark.parametrize(("first", "local"), [(0, 6), (2, 2)])
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts(tokens, first, local, dtype):
    gate_up, down = randn(local, 48, 72, dtype=dtype) / 8, randn(local, 72, 24, dtype=dtype) / 5
    scores = torch.rand(tokens, 6, device=DEVICE)
    scores[:, 2] += 0.7  # One expert fills several tiles.
    weights, ids = scores.topk(2)
    packed, args = (gate_up, down, first, 6), (randn(tokens, 72, dtype=dtype), weights, ids.int())
    assert_close(CUDA.pack_experts(*packed)(*args), REFERENCE.pack_experts(*packed)(*args), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cut_offs_and_draws(dtype):
    assert_samples_as_the_reference(CUDA, dtype, DEVICE, vocab=8300)  # two tiles
