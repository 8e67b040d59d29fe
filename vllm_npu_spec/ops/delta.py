"""The gated delta rule, in plain torch that a graph can hold.

Each value head has a state S [value size, key size]. For each token:

    S = exp(g) S;   u = beta (v - S k);   S = S + u k^T;   output = S q / sqrt(key size)

T counts tokens, B requests, and H key heads, each of which serves G value heads.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.finite import finite
from vllm_npu_spec.ops.span import Layout

RUN = 64  # tokens of a prompt that go through the state together


class DeltaInputs(NamedTuple):
    query: Tensor  # [T, H, key size], of length 1
    key: Tensor  # the same
    value: Tensor  # [T, H * G, value size]
    g: Tensor  # [T, H * G] float32, not positive
    beta: Tensor  # [T, H * G]

    def part(self, first: int, end: int | None = None) -> "DeltaInputs":
        return DeltaInputs(*(x[first:end] for x in self))


class DeltaRule:
    """Made once for a pass, and called by each layer with its states [places, H * G, V, K].

    A request has one state, at its entry of `places` [B]. A chunk of a prompt advances it at once.
    The first `num_decodes` requests end in drafts, so theirs is right only after `commit`. Anything
    may be written to the place `scratch`, and there are at least as many places as their tokens.
    """

    def __init__(self, layout: Layout, num_decodes: int, places: Tensor, scratch: int) -> None:
        self.layout, self.num_decodes, self.scratch = layout, num_decodes, scratch
        self.decode_places, self.prompt_places = places[:num_decodes], places[num_decodes:]
        self.decode_tokens, self.width = layout.host_starts[num_decodes], layout.host_lens[0]
        self._commits: list[Callable[[Tensor], None]] = []

    def __call__(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        """[T, H * G, value size]."""
        outputs = []
        if self.num_decodes:
            outputs.append(self.verify(states, inputs.part(0, self.decode_tokens)))
        if len(self.prompt_places):
            outputs.append(self.prefill(states, inputs.part(self.decode_tokens)))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(inputs.value.dtype)

    def commit(self, last: Tensor) -> None:
        """Bring each decode's states to its token at offset `last` [B]."""
        while self._commits:
            self._commits.pop()(last[: self.num_decodes])

    def verify(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        places, runs = self.decode_places, _Runs.of(inputs, self.width)
        output, updates = runs.attend(_read(states, places, inputs.key.shape[1]))
        self._commits.append(partial(self._keep, states, runs.key, runs.decays, updates))
        return _by_token(output)

    def _keep(
        self, states: Tensor, key: Tensor, decays: Tensor, updates: Tensor, last: Tensor
    ) -> None:
        state = _read(states, self.decode_places, key.shape[1])
        row = last.view(-1, 1, 1, 1, 1).expand(*decays.shape[:3], 1, decays.shape[4])
        _write(states, self.decode_places, _advance(state, key, decays.gather(3, row), updates))

    def prefill(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        outputs, first = [], 0
        lens = self.layout.host_lens[self.num_decodes :]
        for place, length in zip(self.prompt_places[:, None], lens, strict=True):
            state, parts = _read(states, place, inputs.key.shape[1]), []
            runs = _Runs.of(inputs.part(first, first + length), min(length, RUN))
            for run in map(_Runs._make, zip(*(x.split(1) for x in runs), strict=True)):
                output, updates = run.attend(state)
                state = _advance(state, run.key, run.decays[..., -1:, :], updates)
                parts.append(output)
            _write(states, place, state)
            outputs.append(_by_token(torch.cat(parts))[:length])
            first += length
        return torch.cat(outputs)


class _Runs(NamedTuple):
    """Runs of n tokens, with all that does not depend on the state before them. In float32."""

    query: Tensor  # [runs, H, 1, n, key size], scaled
    key: Tensor  # the same
    value: Tensor  # [runs, H, G, n, value size]
    # [runs, H, G, n, 1 + n]: what is left, at each token, of the first state and of each update
    decays: Tensor
    solver: Tensor  # [runs, H, G, n, n]: turns what the first state gets wrong into the updates u
    scores: Tensor  # [runs, H, G, n, n]: each update's share in each output

    @classmethod
    def of(cls, inputs: DeltaInputs, n: int) -> "_Runs":
        heads = inputs.key.shape[1]

        def runs(x: Tensor) -> Tensor:
            # Zeros change no state. A NaN in a rejected draft would spread through the masks.
            x = finite(x.float())
            if missing := -len(x) % n:
                x = F.pad(x, (0, 0, 0, 0, 0, missing))
            return x.unflatten(0, (-1, n)).unflatten(2, (heads, -1)).movedim(1, 3)

        query, key, value = map(runs, inputs[:3])
        g, beta = (runs(x[..., None]) for x in inputs[3:])
        query, sums = query * query.shape[-1] ** -0.5, g.cumsum(3)
        decays = (sums - F.pad(sums.mT, (1, 0))).clamp(max=0).exp().tril(1)
        solver = _inverse(beta * (key @ key.mT) * decays[..., 1:]) * beta.mT
        return cls(query, key, value, decays, solver, (query @ key.mT) * decays[..., 1:])

    def attend(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the updates, both shaped like `value`."""
        read = torch.cat([self.query, self.key], 3) @ state.mT
        by_query, by_key = (x * self.decays[..., :1] for x in read.chunk(2, 3))
        updates = self.solver @ (self.value - by_key)
        return by_query + self.scores @ updates, updates


def _advance(state: Tensor, key: Tensor, decays: Tensor, updates: Tensor) -> Tensor:
    """The state after one token of each run, given that token's row of `decays`."""
    return torch.addcmul((updates.mT * decays[..., 1:]) @ key, state, decays[..., :1])


def _inverse(matrix: Tensor) -> Tensor:
    """Of the identity plus what lies below the diagonal of `matrix`.

    Each round joins pairs of diagonal blocks. A power series is shorter, but overflows when a
    token repeats, and a triangular solver is not known to work in a graph on every device.
    """
    index = torch.arange(matrix.shape[-1], device=matrix.device)
    inverse, size = (index[:, None] == index).to(matrix.dtype), 1
    while size < len(index):
        run = index // size
        corners = (run[:, None] == run + 1) & (run % 2 == 0)
        inverse, size = inverse - inverse @ (matrix * corners) @ inverse, 2 * size
    return inverse


def _read(states: Tensor, places: Tensor, heads: int) -> Tensor:
    return states.index_select(0, places).float().unflatten(1, (heads, -1))


def _write(states: Tensor, places: Tensor, state: Tensor) -> None:
    states.index_copy_(0, places, state.flatten(1, 2).to(states.dtype))


def _by_token(output: Tensor) -> Tensor:
    return output.movedim(3, 1).flatten(0, 1).flatten(1, 2)
