"""The CPU's compiled kernels against the torch references, and its replay against plain calls."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.helpers.sampling import assert_samples_as_the_reference
from vllm_npu_spec.devices.cpu.device import CpuDevice
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.span import KVCache, Layout, Span

REFERENCE = Kernels()


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    device = CpuDevice()
    device.open(0)
    return device


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 13, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear(cpu, rows, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, 70), (41, 70), (41,)))
    expected = (x.double() @ weight.double().T + bias).to(dtype)
    assert_close(cpu.kernels.pack_linear(weight)(x, bias), expected)


def test_weights_lose_their_low_bits_only_if_all_are_zero(cpu):
    x, weight = torch.randn(4, 64), torch.randn(33, 64).bfloat16().float()
    narrow = cpu.kernels.pack_linear(weight)
    weight[-1, -1] *= 1 + 2**-20
    wide = cpu.kernels.pack_linear(weight)
    assert wide.tensors()[0].nbytes == 2 * narrow.tensors()[0].nbytes
    assert torch.equal(narrow(x, None)[:, :-1], wide(x, None)[:, :-1])


def test_linear_takes_strided_input_of_any_rank(cpu):
    x, weight = torch.randn(3, 2, 50)[..., ::2], torch.randn(32, 25)
    assert_close(cpu.kernels.pack_linear(weight)(x, None), x @ weight.T)


def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(cpu):
    x, linear = torch.randn(11, 300), cpu.kernels.pack_linear(torch.randn(64, 300))
    alone = torch.cat([linear(row[None], None) for row in x])
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert torch.equal(linear(x, None), alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_and_activation(cpu, dtype):
    x, residual = torch.randn(5, 3, 74).to(dtype).chunk(2, -1)
    weight = torch.randn(37).to(dtype)
    gates = torch.linspace(-120, 120, 4000).view(4, -1).to(dtype)
    for name, args in {
        "rms_norm": (x, weight, 1e-5),
        "add_rms_norm": (x, residual, weight, 1e-5),
        "swiglu": (torch.cat([gates, torch.randn_like(gates)], 1),),
    }.items():
        actual, expected = (getattr(kernels, name)(*args) for kernels in (cpu.kernels, REFERENCE))
        assert_close(actual, expected, rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("rotary", [16, 8])
def test_rope(cpu, neox, rotary):
    query, key = torch.randn(5, 96).split([64, 32], 1)
    args = torch.tensor([3, 0, 9, 9, 1]), query, key, torch.randn(10, rotary), 16, neox
    assert_close(cpu.kernels.rope(*args), REFERENCE.rope(*args))


@pytest.mark.parametrize("width", [8, 12], ids=["mla", "gqa"])
def test_write_kv_skips_padding_and_makes_finite_what_attention_mixes(cpu, width):
    key, value = torch.randn(4, 2, 12 + width).split([12, width], -1)
    for x in (key, value):
        x[2, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    slots = torch.tensor([9, -1, 0, 23], dtype=torch.int32)
    caches = [KVCache(torch.zeros(3, 8, 2, 12), torch.zeros(3, 8, 2, width)) for _ in range(2)]
    cpu.kernels.write_kv(key, value, caches[0], slots)
    REFERENCE.write_kv(key, value, caches[1], slots)
    assert_close(*caches, equal_nan=True)
    assert [bool(x.isfinite().all()) for x in caches[0]] == [width == 8, width == 12]


def span_of(lens, seq_lens, causal):
    table = (torch.randperm(12 * len(lens)).view(len(lens), 12) + 1).int()
    layout = Layout.of(lens, lambda array: torch.from_numpy(np.array(array)))
    return Span(layout, table, torch.tensor(seq_lens, dtype=torch.int32), None, None, causal)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "window", "causal", "latent"),
    [
        (9, 3, None, True, False),
        (2, 2, None, True, False),
        (4, 1, 11, True, False),
        (4, 2, None, False, False),
        (20, 1, None, True, True),
        (3, 1, None, False, True),
    ],
)
def test_paged_attention(cpu, heads, kv_heads, window, causal, latent):
    span = span_of([4, 1, 4, 37], [90, 1, 16, 50], causal)
    cache = KVCache(torch.randn(49, 8, kv_heads, 20), torch.randn(49, 8, kv_heads, 14))
    for pages in cache:
        pages[0] = torch.nan
    query, rope = (3 * torch.randn(46, heads, 34)).split([20, 14], -1)
    options = {"query_rope": rope if latent else None, "window": window, "with_lse": True}
    actual, expected = (
        kernels.plan_attention(span)(query, cache, 0.2, **options)
        for kernels in (cpu.kernels, REFERENCE)
    )
    assert_close(actual, expected)


def test_a_query_without_keys_gets_zeros(cpu):
    cache = KVCache(*torch.randn(2, 13, 8, 1, 16))
    attention = cpu.kernels.plan_attention(span_of([2], [0], causal=False))
    out, lse = attention(torch.randn(2, 2, 16), cache, 1.0, with_lse=True)
    assert not out.any()
    assert lse.isneginf().all()


def test_graphs_that_share_memory_follow_their_inputs(cpu):
    x, linear = torch.randn(4, 16), cpu.kernels.pack_linear(torch.randn(16, 16))

    def work(depth):
        early = state = x * 2
        for _ in range(depth):
            state = linear(state, None).tanh()
            state[:, :3] += early[:, 3:6]
        values, order = state.sort()
        return values.t_(), (early + order)[1:], x[0]

    graphs = {depth: cpu.new_graph({}) for depth in (1, 5)}
    results = {n: graph.capture(lambda _, n=n: work(n)) for n, graph in graphs.items()}
    for depth in (5, 1, 5):
        x.normal_()
        graphs[depth].replay()
        assert_close(results[depth], work(depth), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cut_offs_and_draws(cpu, dtype):
    assert_samples_as_the_reference(cpu.kernels, dtype, "cpu", vocab=1000)


def test_misfits_raise_rather_than_read_other_memory(cpu):
    kernels, x, pages = cpu.kernels, torch.randn(1, 16), torch.zeros(2, 8, 1, 16)
    with pytest.raises(RuntimeError, match="takes 32 features got 16"):
        kernels.pack_linear(torch.randn(16, 32))(x, None)
    with pytest.raises(AssertionError, match="as wide"):
        kernels.rms_norm(x, torch.ones(8), 1e-5)
    with pytest.raises(AssertionError, match="rotary table"):
        kernels.rope(torch.tensor([4]), x, x, torch.randn(4, 16), 16, True)
    with pytest.raises(AssertionError, match="outside the cache"):
        kernels.write_kv(x[None], x[None], KVCache(pages, pages), torch.tensor([16]).int())


def test_a_replay_gives_the_bits_of_an_eager_call(cpu):
    x, n = torch.zeros(3, 40), torch.zeros(3, 1, dtype=torch.int64)

    def work(_=None):
        copied = torch.empty(3, 40).copy_(x[0])
        bits = ((n ^ torch.arange(40)) >> 3) * 0x735A_2D97 & 0xFFFF
        mixed = n - n.int(), n * 0.5, n.add(n, alpha=2), n[0, 0] - 1, n + True
        mixed += n // 7, n % 7, n.int() > 5, n < n.int(), n.int() * 3, n.int() + n[0, 0]
        mixed += bits[n % 3 - 1], bits[n % 3, n.int() % 40], bits[:, n % 40], x[n % 3]
        return copied, bits, mixed, x.argmax(-1), x.T.max(0), x.argmax(0, True), x[0].argmax(0)

    graph = cpu.new_graph({})
    result = graph.capture(work)
    x.normal_().round_()  # with ties
    n.random_(-(2**40), 2**40)
    graph.replay()
    assert_close(result, work(), rtol=0, atol=0)
