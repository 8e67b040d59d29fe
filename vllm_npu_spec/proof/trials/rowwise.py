"""Trials of the kernels that take each token by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.ops.int8 import Int8Weight, StaticInput
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.proof.trials.trial import INT8_LIMIT, Load, Trial, of_kernel, on_both

EPS, POSITIONS = 1e-5, 300


def linear(load: Load, inputs: int, outputs: int) -> Trial:
    weight, x = load.randn(outputs, inputs, scale=inputs**-0.5), load.randn(load.tokens, inputs)
    return on_both(lambda k, weight, x: partial(k.pack_linear(weight), x, None), weight, x)


def rms_norm(load: Load, width: int) -> Trial:
    return of_kernel("rms_norm", load.randn(load.tokens, width, scale=3), load.randn(width), EPS)


def add_rms_norm(load: Load, width: int) -> Trial:
    x, residual = load.randn(2, load.tokens, width)
    return of_kernel("add_rms_norm", x, residual, load.randn(width), EPS)


def swiglu(load: Load, width: int) -> Trial:
    return of_kernel("swiglu", load.randn(load.tokens, 2 * width))


def rope_table(load: Load, rotary: int) -> Tensor:
    angles = torch.rand(POSITIONS, rotary // 2) * 6.28
    return torch.cat([angles.cos(), angles.sin()], -1).to(load.dtype)


def rope(load: Load, heads: int, kv_heads: int, head_size: int, rotary: int, neox: bool) -> Trial:
    def prepare(kernels: Kernels, at: Tensor, both: Tensor, table: Tensor) -> Callable[[], Any]:
        def rotate() -> Any:
            # They are parts of one projection, which a kernel may rotate in place.
            parts = (both if load.timed else both.clone()).tensor_split([heads * head_size], 1)
            return kernels.rope(at, parts[0], parts[1], table, head_size, neox)

        return rotate

    both = load.randn(load.tokens, (heads + kv_heads) * head_size)
    return on_both(
        prepare, torch.randint(POSITIONS, (load.tokens,)), both, rope_table(load, rotary)
    )


def by_head(load: Load, heads: int, inputs: int, outputs: int) -> Trial:
    """The input is a slice, as MLA's query is."""
    x = load.randn(load.tokens, heads, inputs + 64)
    weight = load.randn(heads, inputs, outputs, scale=inputs**-0.5)
    return on_both(
        lambda k, x, weight: lambda: k.by_head(x[..., :inputs], weight).contiguous(), x, weight
    )


def int8_weight(outputs: int, inputs: int, bits: int = 8, static: bool = False) -> Int8Weight:
    scale = (torch.rand(outputs) + 0.5) * inputs**-0.5 / (75 if bits == 8 else 4.7)
    if bits == 4:
        return Int8Weight(torch.randint(256, (outputs // 2, inputs), dtype=torch.uint8), scale)
    values = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
    if not static:
        return Int8Weight(values, scale)
    step, offset = torch.full((1,), 1 / 32), torch.full((1,), 9, dtype=torch.int32)
    bias = -offset * values.sum(1, dtype=torch.int32)
    return Int8Weight(values, scale * step, StaticInput(step, offset, bias))


def int8_linear(load: Load, inputs: int, outputs: int, bits: int, static: bool) -> Trial:
    weight, x = int8_weight(outputs, inputs, bits, static), load.randn(load.tokens, inputs)
    return on_both(
        lambda kernels, weight, *rest: partial(kernels.pack_int8_linear(weight), *rest),
        *(weight, x, None if load.timed else load.randn(outputs)),
        limit=INT8_LIMIT,
    )


def int8_norm(load: Load, width: int, static: bool) -> Trial:
    """With a linear layer that reads it, since a value may round either way."""

    def prepare(kernels: Kernels, weight: Int8Weight, gain: Tensor, *inputs: Tensor) -> Any:
        norm = kernels.pack_int8_norm(gain, EPS, weight.static)
        layer = kernels.pack_int8_linear(weight)

        def call() -> list[Tensor]:
            x, residual = inputs
            normed, total = (
                norm(x, residual) if norm else kernels.add_rms_norm(x, residual, gain, EPS)
            )
            return [layer(normed, None), total]

        return call

    weight, gain = int8_weight(128, width, static=static), 1 + load.randn(width, scale=0.1)
    return on_both(prepare, weight, gain, *load.randn(2, load.tokens, width), limit=INT8_LIMIT)
