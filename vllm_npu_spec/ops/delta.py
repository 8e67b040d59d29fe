"""The gated delta rule, in plain torch that a graph can hold.

Each value head has a state S [value size, key size]. For each token:

    S = exp(g) S;   u = beta (v - S k);   S = S + u k^T;   output = S q / sqrt(key size)

T counts tokens, B requests, and H key heads, each of which serves G value heads.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_npu_spec.ops.span import Layout

RUN = 64  # tokens of a prompt that go through the state together


class DeltaInputs(NamedTuple):
    """All finite: a NaN in a rejected draft would spread through the masks."""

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
        self._tables = cache(partial(_Tables.of, device=places.device))  # by the length of a run
        self._commits: list[Callable[[Tensor], None]] = []

    def __call__(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        """[T, H * G, value size]."""
        outputs = []
        if self.num_decodes:
            outputs.append(self.verify(states, inputs.part(0, self.decode_tokens)))
        if len(self.prompt_places):
            outputs.append(self.prefill(states, inputs.part(self.decode_tokens)))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def commit(self, last: Tensor) -> None:
        """Bring each decode's states to its token at offset `last` [B]."""
        while self._commits:
            self._commits.pop()(last[: self.num_decodes])

    def verify(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        runs = _Runs.of(inputs, self._tables(self.width))
        output, updates = runs.attend(_read(states, self.decode_places))
        self._commits.append(partial(self._keep, states, runs.key, runs.decays, updates))
        return _by_token(output, inputs)

    def _keep(
        self, states: Tensor, key: Tensor, decays: Tensor, updates: Tensor, last: Tensor
    ) -> None:
        row = last.view(-1, 1, 1, 1, 1).expand(*decays.shape[:3], 1, decays.shape[4])
        state = _advance(_read(states, self.decode_places), key, decays.gather(3, row), updates)
        states.index_copy_(0, self.decode_places, state.to(states.dtype))

    def prefill(self, states: Tensor, inputs: DeltaInputs) -> Tensor:
        outputs, first = [], 0
        lens = self.layout.host_lens[self.num_decodes :]
        for place, length in zip(self.prompt_places[:, None], lens, strict=True):
            state, parts = _read(states, place), []
            runs = _Runs.of(inputs.part(first, first + length), self._tables(min(length, RUN)))
            for run in map(_Runs._make, zip(*(x.split(1) for x in runs), strict=True)):
                output, updates = run.attend(state)
                state = _advance(state, run.key, run.decays[..., -1:, :], updates)
                parts.append(output)
            states.index_copy_(0, place, state.to(states.dtype))
            outputs.append(_by_token(torch.cat(parts), inputs)[:length])
            first += length
        return torch.cat(outputs)


class _Tables(NamedTuple):
    """What runs of n tokens need in every layer."""

    spans: Tensor  # [n, n * (1 + n)]: which tokens' g go into each entry of `_Runs.decays`
    earlier: Tensor  # [n, 1 + n]: which of those entries count
    identity: Tensor  # [n, n]
    corners: list[Tensor]  # [n, n] each: -1 in the lower left of diagonal blocks of 2, 4, 8...

    @classmethod
    def of(cls, n: int, device: torch.device) -> "_Tables":
        index, since = torch.arange(n, device=device), torch.arange(1 + n, device=device)
        token = index[:, None, None]
        spans = ((token >= since) & (token <= index[:, None])).flatten(1).float()
        runs = [index // (1 << level) for level in range(max(1, (n - 1).bit_length()))]
        corners = [-((run[:, None] == run + 1) & (run % 2 == 0)).float() for run in runs]
        earlier = (since <= index[:, None] + 1).float()
        return cls(spans, earlier, (index[:, None] == index).float(), corners)

    def inverse(self, matrix: Tensor) -> Tensor:
        """Of the identity plus what lies below the diagonal of `matrix`.

        Each round joins pairs of diagonal blocks. A power series is shorter, but overflows when a
        token repeats, and a triangular solver is not known to work in a graph on every device.
        """
        flat = matrix.flatten(0, -3)
        inverse = torch.addcmul(self.identity, flat, self.corners[0])
        for corners in self.corners[1:]:
            inverse = torch.baddbmm(inverse, inverse @ (flat * corners), inverse)
        return inverse.view(matrix.shape)


class _Runs(NamedTuple):
    """R runs of n tokens, with all that does not depend on the state before them."""

    both: Tensor  # [R, H, 2 n, key size] float32: the queries, then the keys
    value: Tensor  # [R, H, G, n, value size]
    # [R, H, G, n, 1 + n]: what is left, at each token, of the first state and of each update
    decays: Tensor
    solver: Tensor  # [R, H, G, n, n]: turns what the first state gets wrong into the updates u
    scores: Tensor  # [R, H, G, n, n]: each update's share in each output

    @property
    def key(self) -> Tensor:
        return self.both.chunk(2, 2)[1]

    @classmethod
    def of(cls, inputs: DeltaInputs, tables: _Tables) -> "_Runs":
        heads, n = inputs.key.shape[1], len(tables.identity)

        def runs(x: Tensor) -> Tensor:
            if missing := -len(x) % n:  # Zeros change no state.
                x = F.pad(x, (0, 0, 0, 0, 0, missing))
            return x.unflatten(0, (-1, n)).unflatten(2, (heads, -1)).movedim(1, 3)

        query, key, value = map(runs, inputs[:3])
        g, beta = (runs(x[..., None]) for x in inputs[3:])
        both = torch.cat([query, key], 3)[:, :, 0].float()
        decays = (g[..., 0] @ tables.spans).exp_().unflatten(-1, (n, -1)).mul_(tables.earlier)
        by_query, by_key = (both @ both[:, :, n:].mT)[:, :, None].chunk(2, 3)
        solver = tables.inverse(beta * decays[..., 1:] * by_key).mul_(beta.mT)
        return cls(both, value, decays, solver, decays[..., 1:] * by_query)

    def attend(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, still unscaled, and the updates. Both are shaped like `value`."""
        runs, heads, group, _, size = self.value.shape
        read = self.both @ state.view(runs, heads, group * size, -1).mT
        by_query, by_key = read.unflatten(3, (group, size)).transpose(2, 3).chunk(2, 3)
        left = self.decays[..., :1]
        wrong = torch.addcmul(self.value, by_key, left, value=-1, out=read.new_empty(by_key.shape))
        updates = self.solver @ wrong
        return (self.scores @ updates).addcmul_(by_query, left), updates


def _advance(state: Tensor, key: Tensor, decays: Tensor, updates: Tensor) -> Tensor:
    """In place, to one token of each run, given that token's row of `decays`."""
    runs, heads, group, n, size = updates.shape
    kept = updates.new_empty(runs, heads, group, size, n)
    torch.mul(updates.mT, decays[..., 1:], out=kept)
    state.view(runs, heads, group, size, -1).mul_(decays[..., :1])
    flat = state.view(runs * heads, group * size, -1)
    flat.baddbmm_(kept.view(len(flat), -1, n), key.flatten(0, 1))
    return state


def _read(states: Tensor, places: Tensor) -> Tensor:
    return states.index_select(0, places).float()


def _by_token(output: Tensor, inputs: DeltaInputs) -> Tensor:
    """Scaled, and in the inputs' dtype."""
    by_token = output.movedim(3, 1)
    result = inputs.value.new_empty(by_token.shape)
    torch.mul(by_token, inputs.key.shape[-1] ** -0.5, out=result)
    return result.flatten(0, 1).flatten(1, 2)
