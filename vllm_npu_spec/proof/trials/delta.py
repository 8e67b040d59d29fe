"""The trial of the gated delta rule, against its definition run token by token."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.delta import DeltaInputs
from vllm_npu_spec.ops.span import Layout
from vllm_npu_spec.proof.compare import DEVICE, in_float32, on_device, tolerance
from vllm_npu_spec.proof.trials.trial import Load, Trial


def _inputs(load: Load, tokens: int, heads: int, group: int, sizes: Sequence[int]) -> DeltaInputs:
    """As in real models, g goes far below -1 in some heads, and beta can round to 1."""
    query, key = F.normalize(torch.randn(2, tokens, heads // group, sizes[1]), dim=-1)
    g = -torch.rand(tokens, heads) * torch.logspace(-3, 1.7, heads)
    beta = load.randn(tokens, heads, scale=3).sigmoid().clamp(min=0.05)
    # Where the state is forgotten, a query at right angles to its key would give only rounding.
    query, value = F.normalize(query + key, dim=-1), load.randn(tokens, heads, sizes[0])
    return DeltaInputs(query.to(load.dtype), key.to(load.dtype), value, g, beta)


def _by_definition(state: Tensor, inputs: DeltaInputs, last: int) -> tuple[Tensor, Tensor]:
    """One request's outputs, and its state after the token at `last`."""
    outputs, kept = [], state
    for at, (query, key, value, g, beta) in enumerate(zip(*inputs, strict=True)):
        query, key = (x.repeat_interleave(len(value) // len(key), 0) for x in (query, key))
        state = state * g.exp()[:, None, None]
        update = beta[:, None] * (value - (state * key[:, None]).sum(-1))
        state = state + update[..., None] * key[:, None]
        outputs.append((state * query[:, None]).sum(-1) * key.shape[-1] ** -0.5)
        kept = state if at == last else kept
    return torch.stack(outputs), kept


def delta(
    load: Load,
    heads: int,
    group: int,
    key_size: int,
    value_size: int,
    state_dtype: str,
    chunks: Sequence[int] = (),
    allocate: Callable[[Tensor], Tensor] = lambda x: x.new_empty(1 + len(x), *x.shape[1:]),
) -> Trial:
    """Decodes accept 0, 1, 2... drafts. The states are the last of a tensor from `allocate`.

    All places but the scratch one, which is last, are compared, so that a stray write shows.
    """
    lens = [*[load.rows] * load.segments, *chunks]
    last = [*(i % load.rows for i in range(load.segments)), *(n - 1 for n in chunks)]
    inputs = _inputs(load, sum(lens), heads, group, (value_size, key_size))
    count, dtype = max(load.tokens, len(lens)) + 1, getattr(torch, state_dtype)
    states = (torch.randn(count, heads, value_size, key_size) / 10).to(dtype)
    places, layout = torch.randperm(count - 1)[: len(lens)], Layout.of(lens, DEVICE.upload)

    def want() -> list[Tensor]:
        outputs, after = [], states.float().clone()
        for place, first, length, end in zip(places, layout.host_starts, lens, last, strict=False):
            own = in_float32(DeltaInputs(*(x[first : first + length] for x in inputs)))
            output, after[place] = _by_definition(after[place].clone(), own, end)
            outputs.append(output)
        return [torch.cat(outputs), after[:-1].flatten(2)]

    placed, before, ends = on_device((inputs, states, torch.tensor(last)))
    own = allocate(before)[1:]  # As for any layer but the first, they begin inside their tensor.
    at = on_device(places) + (len(own) - count)

    def plan(_: object) -> Callable[[], list[Tensor]]:
        rule = DEVICE.kernels.plan_delta(layout, load.segments, at, len(own) - 1)

        def call() -> list[Tensor]:
            if not load.timed:
                own[-count:] = before
            output = rule(own, placed)
            rule.commit(ends)
            return [output, own[-count:-1].flatten(2)]

        return call

    return Trial(plan, want, tolerance(dtype), captured=not chunks)
