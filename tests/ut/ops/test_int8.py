"""The int8 kernels of this device, and the portable ones, against float64 arithmetic."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.models.quantized import integers_of
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.devices.cpu.graph import Recorder
from vllm_npu_spec.devices.cuda.int8 import product as cublas_product
from vllm_npu_spec.ops import int8
from vllm_npu_spec.ops.int8 import Int8Weight
from vllm_npu_spec.ops.kernels import Kernels


def random_weight(*shape, bits=8):
    if bits == 4:
        values = torch.randint(256, (*shape[:-2], shape[-2] // 2, shape[-1])).byte()
        return Int8Weight(values, torch.rand(shape[:-1]) / 30)
    return Int8Weight(torch.randint(-128, 128, shape).char(), torch.rand(shape[:-1]) / 500)


def dynamic_linear(x, weight):
    step = x.abs().amax(-1, keepdim=True) / 127
    values = integers_of(weight.values, weight.scale).double()
    return (x / step).round() * step @ (values * weight.scale[:, None]).T


@pytest.mark.parametrize("product", [int8.widened_product, cublas_product])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 600, 512), (32, 8, 64), (5, 7, 20)])
def test_products_are_exact(product, rows, outputs, inputs):
    x, values = random_weight(rows, inputs).values, random_weight(outputs, inputs).values
    assert torch.equal(product(x, values).long(), x.long() @ values.long().T)


@pytest.mark.parametrize("product", [int8.widened_product, cublas_product])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 2400, 512), (32, 8, 64), (5, 6, 20)])
def test_products_with_four_bits_are_exact(product, rows, outputs, inputs):
    x, weight = random_weight(rows, inputs).values, random_weight(outputs, inputs, bits=4)
    expected = x.long() @ integers_of(weight.values, weight.scale).long().T
    assert torch.equal(product(x, weight.values).long(), expected)


def test_a_row_of_zeros_gives_the_bias():
    linear, bias = Kernels().pack_int8_linear(random_weight(8, 16)), torch.randn(8)
    assert torch.equal(linear(torch.zeros(1, 16), bias)[0], bias)


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize(("bits", "inner"), [(8, 32), (4, 64), (4, 32)])  # Ascend widens the last.
def test_experts_of_one_rank_among_several(portable, bits, inner):
    torch.manual_seed(0)
    gate_up, first = random_weight(3, 2 * inner, 64, bits=bits), 2
    down = random_weight(3, 64, inner, bits=bits)
    x, weights = torch.randn(6, 64).half(), torch.rand(6, 2)
    ids = torch.rand(6, 8).topk(2).indices.int()
    expected = torch.zeros(6, 64, dtype=torch.float64)
    for token, choice in ((ids >= first) & (ids < first + 3)).nonzero().tolist():
        index = int(ids[token, choice]) - first
        gate, up = dynamic_linear(x[token].double(), gate_up.expert(index)).chunk(2)
        result = dynamic_linear(F.silu(gate) * up, down.expert(index))
        expected[token] += weights[token, choice] * result

    if portable:
        with Recorder():  # It raises on whatever a graph could not replay.
            found = Kernels().pack_int8_experts(gate_up, down, first, 8)(x, weights, ids)
    else:
        device = get_device()
        device.open(0)
        on = device.torch_device
        gate_up, down = (Int8Weight(w.values.to(on), w.scale.to(on)) for w in (gate_up, down))
        experts = device.kernels.pack_int8_experts(gate_up, down, first, 8)
        found = experts(x.to(on), weights.to(on), ids.to(on)).cpu()
    assert (found - expected).abs().max() < 0.01 * expected.abs().max()
