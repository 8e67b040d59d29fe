"""The operators that `npu_spec.fused: false` turns off, against the plain steps that they join."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.int8 import Int8Weight, StaticInput
from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.paged import PagedAttention
from vllm_npu_spec.ops.span import KVCache
from vllm_npu_spec.tools.check.catalogue import NotApplicable
from vllm_npu_spec.tools.check.probes import int8
from vllm_npu_spec.tools.check.probes.compare import (
    DEVICE,
    DTYPE,
    REFERENCE,
    compare,
    compare_kernel,
    in_float32,
    on_device,
    randn,
    remark,
)
from vllm_npu_spec.tools.check.probes.requests import BLOCK, LATENT, ROTARY, Requests

TOKENS, HEADS, SCALE, EPS = 13, 6, 0.06, 1e-5
KV_LENS = [130, 4, 300]


def _require_fused() -> None:
    if not DEVICE.kernels.fused:
        raise NotApplicable("this device has no operators for npu_spec.fused to turn off")


def attention_output() -> str:
    _require_fused()
    requests = Requests([4] * 3, KV_LENS, slack=3)

    def fill(paged: PagedAttention, cache: KVCache, query: Tensor, _: None) -> Tensor:
        # The margins catch a write out of bounds.
        memory = query.new_ones(3, *query.shape)
        paged.into(memory[1], query, cache, SCALE, None)
        return memory

    def work(params: RoleParams) -> Tensor:
        return fill(*requests.on_device(params.get("target")))

    return remark(compare(work, lambda: fill(*requests.on_host())))


def absorbed_mla() -> str:
    _require_fused()
    # The query is a slice of the projection, and the heads need padding.
    inputs = (
        randn(12, HEADS, 128 + ROTARY),
        randn(HEADS, 128, LATENT, scale=128**-0.5),
        randn(HEADS, LATENT, 128, scale=LATENT**-0.5),
    )

    def attend(plan: Any, query: Tensor, *ups: Tensor) -> Tensor:
        paged, cache, _, rope = plan
        return paged.absorbed(query[..., :128], rope, cache, SCALE, *ups)

    def check(slack: int) -> float | None:
        requests, placed = (
            Requests([4] * 3, KV_LENS, HEADS, mla=True, slack=slack),
            on_device(inputs),
        )
        return compare(
            lambda params: attend(requests.on_device(params.get("target")), *placed),
            lambda: attend(requests.on_host(), *in_float32(inputs)),
        )

    return remark(check(0), check(3))


def _pass() -> tuple[Tensor, Tensor, Tensor]:
    """Positions, slots with padding among them, and the rope's table."""
    angles, slots = torch.rand(300, ROTARY // 2) * 6.28, torch.randperm(3 * BLOCK)[:TOKENS].int()
    slots[::4] = -1
    table = torch.cat([angles.cos(), angles.sin()], -1).to(DTYPE)
    return torch.randint(300, (TOKENS,)), slots, table


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """Only these are fixed: a device may reorder the rotated vectors."""
    return query.flatten(0, 1).float() @ keys.flatten(0, -2).float().T


def latent_rope() -> str:
    _require_fused()

    def rotate(kernels: Kernels, plan: Any, query: Tensor, key: Tensor) -> Tensor:
        return _scores(*kernels.plan_latents(*plan).rotate(query, key))

    inputs = _pass(), randn(TOKENS, HEADS, ROTARY), randn(TOKENS, 1, ROTARY)
    return remark(compare_kernel(rotate, *inputs))


def latent_store() -> str:
    """Whole caches are compared, with a block of margin either side, so a stray write shows."""
    _require_fused()

    def store(kernels: Kernels, plan: Any, pages: list[Tensor], *inputs: Any) -> list[Tensor]:
        latents, keys = (x.clone() for x in pages)
        cache = KVCache(latents[1:4], keys[1:4])
        query, compressed, weight = inputs
        query = kernels.plan_latents(*plan).store(query, compressed, weight, EPS, cache)
        return [latents, _scores(query, keys).T]

    pages = [randn(5, BLOCK, 1, LATENT), torch.zeros(5, BLOCK, 1, ROTARY, dtype=DTYPE)]
    inputs = randn(TOKENS, HEADS, ROTARY), randn(TOKENS, LATENT + ROTARY, scale=3), randn(LATENT)
    return remark(compare_kernel(store, _pass(), pages, *inputs))


def attention_merge() -> str:
    _require_fused()
    parts = [(randn(TOKENS, HEADS, 128), torch.randn(TOKENS, HEADS) * 2) for _ in range(2)]
    return remark(compare_kernel(lambda k, *a: k.merge_attention(*a), *parts, captured=False))


def swiglu_experts() -> str:
    _require_fused()
    return int8.check_experts()


def _norm(*static: Tensor) -> str:
    """With the linear layer that reads it, since a value may round either way."""
    _require_fused()
    values, scale = int8.random_weight(384, int8.HIDDEN)
    if static:
        scale, static = scale * static[0], (*static, (-static[1] * values.sum(1)).int())
    weight, inputs = 1 + randn(int8.HIDDEN, scale=0.1), [randn(TOKENS, int8.HIDDEN) for _ in "xr"]

    def pack(values: Tensor, scale: Tensor, *static: Tensor) -> Int8Weight:
        return Int8Weight(values, scale, StaticInput(*static) if static else None)

    def run(norm: Any, linear: Any, x: Tensor, residual: Tensor) -> list[Tensor]:
        normed, total = norm(x, residual)
        return [linear(normed, None), total]

    plain = partial(REFERENCE.add_rms_norm, weight=weight.float(), eps=EPS)
    linear = REFERENCE.pack_int8_linear(pack(values, scale, *static))
    want = partial(run, plain, linear, *in_float32(inputs))
    packed, placed = pack(*on_device((values, scale, *static))), on_device(inputs)
    norm = DEVICE.kernels.pack_int8_norm(on_device(weight), EPS, packed.static)
    linear = DEVICE.kernels.pack_int8_linear(packed)
    return remark(compare(lambda _: run(norm, linear, *placed), want, limit=int8.LIMIT))


def static_norm() -> str:
    return _norm(torch.tensor([1 / 32]), torch.tensor([9]).int())


def dynamic_norm() -> str:
    return _norm()
