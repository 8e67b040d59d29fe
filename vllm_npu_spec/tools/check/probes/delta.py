"""The gated delta rule of hybrid models, against its definition run token by token."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.delta import DeltaInputs
from vllm_npu_spec.ops.span import Layout
from vllm_npu_spec.tools.check.probes.compare import (
    DEVICE,
    DTYPE,
    LARGE,
    compare,
    in_float32,
    large_empty,
    on_device,
    randn,
    remark,
)
from vllm_npu_spec.tools.check.probes.requests import Requests

KEY_HEADS, HEADS, SIZE = 2, 6, 128
PLACES, SCRATCH = 34, 17


def _inputs(tokens: int) -> DeltaInputs:
    """As in real models, g goes far below -1 in some heads, and beta can round to 1."""
    query, key = (F.normalize(randn(tokens, KEY_HEADS, SIZE).float(), dim=-1) for _ in "qk")
    g = -torch.rand(tokens, HEADS) * torch.logspace(-3, 1.7, HEADS)
    beta = randn(tokens, HEADS, scale=3).sigmoid().clamp(min=0.05)
    # Where the state is forgotten, a query at right angles to its key would give only rounding.
    query = F.normalize(query + key, dim=-1)
    return DeltaInputs(query.to(DTYPE), key.to(DTYPE), randn(tokens, HEADS, SIZE), g, beta)


def _by_definition(state: Tensor, inputs: DeltaInputs, last: int) -> tuple[Tensor, Tensor]:
    """One request's outputs, and its state after the token at `last`."""
    outputs, kept = [], state
    for at, (query, key, value, g, beta) in enumerate(zip(*inputs, strict=True)):
        query, key = (x.repeat_interleave(HEADS // KEY_HEADS, 0) for x in (query, key))
        state = state * g.exp()[:, None, None]
        update = beta[:, None] * (value - (state * key[:, None]).sum(-1))
        state = state + update[..., None] * key[:, None]
        outputs.append((state * query[:, None]).sum(-1) * SIZE**-0.5)
        kept = state if at == last else kept
    return torch.stack(outputs), kept


def _check(
    width: int,
    accepted: Sequence[int],
    chunks: Sequence[int],
    dtype: torch.dtype = torch.float32,
    large: bool = False,
) -> float | None:
    """All places but the scratch one are compared, so a stray write shows."""
    lens, last = [*[width] * len(accepted), *chunks], [*accepted, *(n - 1 for n in chunks)]
    places, inputs = torch.randperm(SCRATCH)[: len(lens)] * 2, _inputs(sum(lens))
    states = randn(PLACES, HEADS, SIZE, SIZE, scale=0.1).to(dtype)
    unused = LARGE // states[0].numel() if large else 0  # places before these

    layout, outputs, after = Layout.of(lens, DEVICE.upload), [], states.float().clone()
    for place, first, length, end in zip(places, layout.host_starts, lens, last, strict=False):
        own = in_float32(inputs.part(first, first + length))
        output, after[place] = _by_definition(after[place].clone(), own, end)
        outputs.append(output)
    places, inputs, states, ends = on_device((places, inputs, states, torch.tensor(last)))

    def results(output: Tensor, states: Tensor) -> list[Tensor]:
        return [output, states[:SCRATCH].flatten(2), states[SCRATCH + 1 :].flatten(2)]

    def work(_: object) -> list[Tensor]:
        # As for any layer but the first, the states begin inside their tensor.
        shape = 1 + unused + PLACES, *states.shape[1:]
        own = (large_empty(shape, dtype) if large else states.new_empty(shape))[1:]
        own[unused:] = states
        rule = DEVICE.kernels.plan_delta(layout, len(accepted), unused + places, unused + SCRATCH)
        output = rule(own, inputs)
        rule.commit(ends)
        return results(output, own[unused:])

    return compare(work, results(torch.cat(outputs), after), captured=not (chunks or large))


def _rollback(dtype: torch.dtype) -> str:
    cases = (4, [3, 0, 1, 2, 0]), (8, [0, 7, 4]), (1, [0, 0])
    return remark(*(_check(width, accepted, [], dtype) for width, accepted in cases))


def delta_prefill() -> str:
    return remark(*(_check(4, [2], [2, 64, 150], dtype) for dtype in {torch.float32, DTYPE}))


def delta_rollback() -> str:
    return _rollback(torch.float32)


def delta_half_state() -> str:
    """On Ascend, many tokens write to the scratch place at once, and a commit has an offset."""
    return _rollback(DTYPE)


def large_states() -> str:
    """All requests and layers share one tensor, which is indexed as a whole."""
    return remark(*(_check(4, [3, 1], [2], dtype, large=True) for dtype in {torch.float32, DTYPE}))


def wide_heads() -> str:
    """Of the attention layers between the delta nets. Ascend's pages disagree on this size."""
    mixed = Requests([1, 4, 70], [130, 260, 70], heads=12, head_size=256)
    decodes = Requests([4] * 3, [130, 4, 300], slack=3, heads=12, head_size=256)
    return remark(mixed.compare(), decodes.compare())
