"""The W8A8 and W4A8 kernels."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.ops.int8 import Int8Weight, StaticInput
from vllm_npu_spec.tools.check.probes.compare import (
    DEVICE,
    REFERENCE,
    compare,
    in_float32,
    on_device,
    plain_operators,
    randn,
    remark,
)

TOKENS, HIDDEN = 13, 256
# With a group's rows above a quarter of its outputs, CANN's W4A8 takes another kernel.
MANY_TOKENS = 300
LIMIT = 0.05  # An activation on the edge between two integers may round either way.


def random_weight(*shape: int) -> tuple[Tensor, Tensor]:
    return torch.randint(-127, 128, shape).to(torch.int8), (torch.rand(shape[:-1]) + 0.5) / 1200


def random_int4_weight(*shape: int) -> tuple[Tensor, Tensor]:
    *experts, outputs, inputs = shape
    values = torch.randint(256, (*experts, outputs // 2, inputs), dtype=torch.uint8)
    return values, (torch.rand(shape[:-1]) + 0.5) / 75


def _pack_linear(kernels: Any, values: Tensor, scale: Tensor, *static: Tensor) -> Any:
    fixed = StaticInput(*static) if static else None
    return kernels.pack_int8_linear(Int8Weight(values, scale, fixed))


def _check(pack: Callable[..., Any], weights: Any, inputs: Any) -> float | None:
    want = partial(pack(REFERENCE, *weights), *in_float32(inputs))
    layer, inputs = pack(DEVICE.kernels, *on_device(weights)), on_device(inputs)
    return compare(lambda _: layer(*inputs), want, limit=LIMIT)


def int8_linear() -> str:
    (values, scale), inputs = random_weight(384, HIDDEN), (randn(TOKENS, HIDDEN), randn(384))
    step, offset = torch.tensor([1 / 32]), torch.tensor([9]).int()
    static = values, scale * step, step, offset, (-offset * values.sum(1)).int()
    return remark(*(_check(_pack_linear, weights, inputs) for weights in ((values, scale), static)))


def int4_linear() -> str:
    """No page gives the order of the four-bit fields, a scale for each channel, or one group."""
    weights = random_int4_weight(384, HIDDEN)
    batches = [(randn(tokens, HIDDEN), randn(384)) for tokens in (1, TOKENS, MANY_TOKENS)]
    return remark(*(_check(_pack_linear, weights, inputs) for inputs in batches))


def int8_experts() -> str:
    with plain_operators():
        return check_experts()


def int4_experts() -> str:
    """With 192 inputs to the second matmul: the pages promise only multiples of 256."""
    with plain_operators():
        return check_experts(random_int4_weight, (TOKENS, 2 * MANY_TOKENS), inner=192)


def check_experts(
    weight: Callable[..., Any] = random_weight,
    batches: tuple[int, ...] = (TOKENS,),
    inner: int = 128,
) -> str:
    def pack(kernels: Any, gate_up: Any, down: Any, first: int) -> Any:
        return kernels.pack_int8_experts(Int8Weight(*gate_up), Int8Weight(*down), first, 8)

    errors = []
    for tokens, (first, count) in product(batches, [(0, 8), (4, 4)]):
        ids = torch.rand(tokens, 8).argsort()[:, :2].int()
        inputs = randn(tokens, HIDDEN), torch.rand(tokens, 2) + 0.1, ids
        weights = weight(count, 2 * inner, HIDDEN), weight(count, HIDDEN, inner), first
        errors.append(_check(pack, weights, inputs))
    return remark(*errors)
