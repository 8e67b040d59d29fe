"""Trials of routing, of experts, and of the tokens' way to them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_npu_spec.ops.int8 import Int8Weight
from vllm_npu_spec.ops.kernels import Experts, Kernels, Routing
from vllm_npu_spec.proof.compare import DEVICE, REFERENCE, in_float32, on_device
from vllm_npu_spec.proof.errors import NotApplicable
from vllm_npu_spec.proof.trials.rowwise import int8_weight
from vllm_npu_spec.proof.trials.trial import INT8_LIMIT, Load, Trial, on_both


def route(load: Load, experts: int, bias: bool, **rule: Any) -> Trial:
    def prepare(kernels: Kernels, logits: Tensor, shift: Tensor | None) -> Callable[[], Any]:
        def weight_by_expert() -> Tensor:
            weights, ids = kernels.route(logits, Routing(**rule, bias=shift))
            return (
                weights if load.timed else torch.zeros_like(logits).scatter(1, ids.long(), weights)
            )

        return weight_by_expert

    return on_both(
        prepare, torch.randn(load.tokens, experts), torch.randn(experts) / 10 if bias else None
    )


def _weights(load: Load, hidden: int, inner: int, bits: int, ids: range) -> list[Any]:
    """Each expert is one matrix, rolled by its id: random numbers for all would take long."""

    def stacked(x: Tensor) -> Tensor:
        if load.timed:
            return x.expand(len(ids), *x.shape).contiguous()
        return torch.stack([x.roll(index, -1) for index in ids])

    shapes = (2 * inner, hidden), (hidden, inner)
    if not bits:
        return [stacked(load.randn(*shape, scale=shape[1] ** -0.5)) for shape in shapes]
    matrices = (int8_weight(*shape, bits) for shape in shapes)
    return [Int8Weight(stacked(each[0]), stacked(each[1])) for each in matrices]


def _pack(kernels: Kernels, weights: list[Any], first: int, total: int) -> Experts:
    if len(weights) > 2:
        return kernels.pack_biased_experts(weights[0], weights[1], weights[2], first, total)
    pack = kernels.pack_experts if isinstance(weights[0], Tensor) else kernels.pack_int8_experts
    return pack(weights[0], weights[1], first, total)


def _choices(tokens: int, total: int, top_k: int) -> tuple[Tensor, Tensor]:
    return torch.rand(tokens, top_k) + 0.1, torch.rand(tokens, total).topk(top_k).indices.int()


def experts(
    load: Load,
    hidden: int,
    inner: int,
    top_k: int,
    bits: int,
    local: int,
    total: int,
    biased: bool = False,
) -> Trial:
    """With other ranks' experts, this rank has the last ones."""
    first, x = total - local, load.randn(load.tokens, hidden)
    weights, ids = _choices(load.tokens, total, top_k)
    # The first of the sorted rows is token 0's, whose NaN must reach no other token.
    skipped = int(not load.timed and load.tokens > 1)
    ids[:skipped], x[:skipped] = (first + torch.arange(top_k)) % total, torch.nan

    def prepare(kernels: Kernels, matrices: list[Any], *inputs: Tensor) -> Callable[[], Tensor]:
        layer = _pack(kernels, matrices, first, total)
        return lambda: layer(*inputs)[skipped:]

    matrices = _weights(load, hidden, inner, bits, range(first, total))
    if biased:  # so large that some values are clamped
        matrices.append((load.randn(local, 2 * inner, scale=5), load.randn(local, hidden, scale=5)))
    return on_both(prepare, matrices, x, weights, ids, limit=INT8_LIMIT if bits else 0)


int8_experts, biased_experts = experts, partial(experts, biased=True)


def shared_experts(load: Load, hidden: int, inner: int) -> Trial:
    """Two MLPs on an input that the same graph makes, so that a missing wait shows."""

    def prepare(kernels: Kernels, source: Tensor, *weights: Tensor) -> Callable[[], Tensor]:
        gate_up, down = map(kernels.pack_linear, weights)

        def call() -> Tensor:
            x = source + 1
            if kernels.ways.of("shared_experts") == "side_stream":
                kernels.fork()
            shared = down(kernels.swiglu(gate_up(x, None)), None)
            kernels.leave()
            routed = down(kernels.swiglu(gate_up(-x, None)), None)
            kernels.join()
            return shared + routed

        return call

    weights = [each[0] for each in _weights(load, hidden, inner, 0, range(1))]
    return on_both(prepare, load.randn(load.tokens, hidden), *weights)


@cache
def _group(backend: str, world: object) -> Any:
    return dist.new_group(backend=backend)


def travel(
    load: Load, hidden: int, inner: int, top_k: int, bits: int, local: int, total: int, spread: int
) -> Trial:
    """All ranks run it together. Each has the same experts' matrices, and tokens of its own."""
    kernels, is_real = DEVICE.kernels, DEVICE.torch_device.type != "meta"
    backend = DEVICE.binding.dist_backend if is_real else "fake"
    kernels.expert_group = group = _group(backend, dist.group.WORLD)
    # Sequence parallelism shares a batch's tokens among `spread` ranks.
    rank, ranks, tokens = group.rank(), group.size(), -(-load.tokens // spread)
    own = slice(rank * tokens, (rank + 1) * tokens)
    x, (weights, ids) = load.randn(ranks * tokens, hidden), _choices(ranks * tokens, total, top_k)
    state = torch.get_rng_state()

    def experts_of(kernels: Kernels, rank: int, place: Callable[[Any], Any]) -> Experts:
        torch.set_rng_state(state)
        matrices = _weights(load, hidden, inner, bits, range(rank * local, (rank + 1) * local))
        return _pack(kernels, place(matrices), rank * local, total)

    def want() -> Tensor:
        inputs = in_float32((x[own], weights[own], ids[own]))
        parts = (experts_of(REFERENCE, each, in_float32)(*inputs) for each in range(ranks))
        return torch.stack(list(parts)).sum(0)

    layer, inputs = (
        experts_of(kernels, rank, on_device),
        on_device((x[own], weights[own], ids[own])),
    )
    if kernels.ways.of("travel") == "gather":
        return Trial(
            lambda _: partial(_gathered, group, layer, inputs[0], *on_device((weights, ids))), want
        )
    if not (dispatch := kernels.plan_dispatch(inputs[0], top_k, total)):
        raise NotApplicable("HCCL's buffer is too small for so many tokens")
    return Trial(lambda _: partial(layer, *inputs, dispatch), want, INT8_LIMIT if bits else 0)


def _gathered(group: Any, layer: Experts, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """The second all-gather stands for that of the router's logits."""
    everyone, out = x.new_empty(len(weights), x.shape[1]), torch.empty_like(x)
    dist.all_gather_single(everyone, x, group)
    dist.all_gather_single(torch.empty_like(weights), weights[: len(x)], group)
    dist.reduce_scatter_single(out, layer(everyone, weights, ids), group=group)
    return out
