"""The kernels that need no cache."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vllm_npu_spec.ops.kernels import Kernels, Routing
from vllm_npu_spec.tools.check.probes import sampling
from vllm_npu_spec.tools.check.probes.compare import (
    DEVICE,
    DTYPE,
    REFERENCE,
    compare,
    compare_kernel,
    in_float32,
    on_device,
    plain_operators,
    randn,
    remark,
)

TOKENS, HIDDEN, EXPERTS = 13, 576, 16


def rms_norm() -> str:
    x, weight = randn(TOKENS, HIDDEN, scale=3), randn(HIDDEN)
    by_head = randn(TOKENS, 4, 128), randn(128)
    cases = (x, weight), by_head
    return remark(*(compare_kernel(lambda k, *a: k.rms_norm(*a), *case, 1e-5) for case in cases))


def add_rms_norm() -> str:
    inputs = randn(TOKENS, HIDDEN), randn(TOKENS, HIDDEN), randn(HIDDEN), 1e-5
    return remark(compare_kernel(lambda k, *a: k.add_rms_norm(*a), *inputs))


def swiglu() -> str:
    return remark(compare_kernel(lambda k, x: k.swiglu(x), randn(TOKENS, 2 * HIDDEN)))


def _rope(*cases: tuple[int, int, int, int, bool]) -> str:
    """Each case: query heads, KV heads, head size, rotary size, and whether the style is NeoX."""

    def rotate(kernels: Kernels, at: Tensor, query: Tensor, key: Tensor, *rest: object) -> object:
        return kernels.rope(at, query.clone(), key.clone(), *rest)  # type: ignore[arg-type]

    errors = []
    for heads, kv_heads, head, rotary, neox in cases:
        angles = torch.rand(300, rotary // 2) * 6.28
        table = torch.cat([angles.cos(), angles.sin()], -1).to(DTYPE)
        query, key = randn(TOKENS, heads * head), randn(TOKENS, kv_heads * head)
        inputs = torch.randint(300, (TOKENS,)), query, key
        errors.append(compare_kernel(rotate, *inputs, table, head, neox))
    return remark(*errors)


def rope() -> str:
    return _rope((6, 2, 64, 64, True), (6, 2, 128, 64, True), (6, 2, 64, 64, False))


def wide_rope() -> str:
    """Qwen3-32B, GLM-4.5 and DeepSeek-V3 on one rank.

    Older CANN releases divide by zero on more than 42 heads of 128, or 69 of 64.
    """
    return _rope((64, 8, 128, 128, True), (96, 8, 128, 64, True), (128, 1, 64, 64, False))


def linear() -> str:
    weight, inputs = randn(384, HIDDEN, scale=HIDDEN**-0.5), (randn(TOKENS, HIDDEN), randn(384))
    want = partial(REFERENCE.pack_linear(weight.float()), *in_float32(inputs))
    layer, inputs = DEVICE.kernels.pack_linear(on_device(weight)), on_device(inputs)
    return remark(compare(lambda _: layer(*inputs), want))


def route() -> str:
    def weight_by_expert(kernels: Kernels, logits: Tensor, bias: Tensor | None) -> Tensor:
        weights, ids = kernels.route(logits, replace(routing, bias=bias))
        return torch.zeros_like(logits, dtype=torch.float32).scatter(1, ids.long(), weights)

    logits = (torch.rand(TOKENS, EXPERTS).argsort() / 4 - 2).to(DTYPE)  # no ties
    errors = []
    for routing in (
        Routing(4, renormalize=True),
        Routing(4, renormalize=False, num_groups=4, top_groups=2),
        Routing(4, True, "sigmoid", 4, 2, scale=2.5, bias=torch.randn(EXPERTS) / 10),
    ):
        errors.append(compare_kernel(weight_by_expert, logits, routing.bias))
    return remark(*errors)


def _experts(first: int, count: int) -> str:
    matrices = randn(count, 256, 256, scale=1 / 16), randn(count, 256, 128, scale=1 / 11)
    ids = torch.rand(TOKENS, EXPERTS).argsort()[:, :4].int()
    ids[0] = torch.arange(4)  # With `first` above 3, this token has no expert on the rank.
    inputs = randn(TOKENS, 256), torch.rand(TOKENS, 4) + 0.1, ids
    # The first of the sorted rows is token 1's. Its NaN must reach no other token.
    ids[1], inputs[0][1] = first + torch.arange(4), torch.nan
    others = torch.tensor([0, *range(2, TOKENS)])
    gate_up, down = in_float32(matrices)
    reference, floats = REFERENCE.pack_experts(gate_up, down, first, EXPERTS), in_float32(inputs)
    gate_up, down = on_device(matrices)
    layer, inputs = DEVICE.kernels.pack_experts(gate_up, down, first, EXPERTS), on_device(inputs)
    rows = on_device(others)
    return remark(compare(lambda _: layer(*inputs)[rows], lambda: reference(*floats)[others]))


def experts() -> str:
    return _experts(0, EXPERTS)


def remote_experts() -> str:
    return _experts(4, 4)


def masked_experts() -> str:
    with plain_operators():
        return _experts(4, 4)


def top_k_top_p() -> str:
    return remark(*sampling.cut_offs())


def noise() -> str:
    return remark(*sampling.hashes())


def draw() -> str:
    return remark(*sampling.draws())
