"""The W8A8 kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.cli.check.probes.compare import (
    DEVICE,
    REFERENCE,
    compare,
    in_float32,
    on_device,
    plain_operators,
    randn,
    remark,
)
from vllm_npu_spec.devices.int8 import Int8Weight, StaticInput

TOKENS, HIDDEN = 13, 256
LIMIT = 0.05  # An activation on the edge between two integers may round either way.


def random_weight(*shape: int) -> tuple[Tensor, Tensor]:
    return torch.randint(-127, 128, shape).to(torch.int8), (torch.rand(shape[:-1]) + 0.5) / 1200


def _check(pack: Callable[..., Any], weights: Any, inputs: Any) -> float | None:
    want = partial(pack(REFERENCE, *weights), *in_float32(inputs))
    layer, inputs = pack(DEVICE.kernels, *on_device(weights)), on_device(inputs)
    return compare(lambda _: layer(*inputs), want, limit=LIMIT)


def int8_linear() -> str:
    def pack(kernels: Any, values: Tensor, scale: Tensor, *static: Tensor) -> Any:
        fixed = StaticInput(*static) if static else None
        return kernels.pack_int8_linear(Int8Weight(values, scale, fixed))

    (values, scale), inputs = random_weight(384, HIDDEN), (randn(TOKENS, HIDDEN), randn(384))
    step, offset = torch.tensor([1 / 32]), torch.tensor([9]).int()
    static = values, scale * step, step, offset, (-offset * values.sum(1)).int()
    return remark(_check(pack, (values, scale), inputs), _check(pack, static, inputs))


def int8_experts() -> str:
    with plain_operators():
        return check_experts()


def check_experts() -> str:
    def pack(kernels: Any, gate_up: Any, down: Any, first: int) -> Any:
        return kernels.pack_int8_experts(Int8Weight(*gate_up), Int8Weight(*down), first, 8)

    ids = torch.rand(TOKENS, 8).argsort()[:, :2].int()
    inputs, errors = (randn(TOKENS, HIDDEN), torch.rand(TOKENS, 2) + 0.1, ids), []
    for first, count in (0, 8), (4, 4):
        weights = random_weight(count, 256, HIDDEN), random_weight(count, HIDDEN, 128), first
        errors.append(_check(pack, weights, inputs))
    return remark(*errors)
