"""Prompt lookup as four loops. In plain torch, its many small calls cost more than chat gains."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from vllm_npu_spec.devices.cpu.ops import compiled_op
from vllm_npu_spec.ops.lookup import (
    COPY,
    FEATURES,
    MEMORY,
    OF_MATCH,
    OWN,
    RIVALS,
    SCORE,
    LookupKernels,
    Match,
    Search,
    Trust,
)

Array = np.ndarray


@njit
def _bucket(text: Array, end: int, factors: Array, buckets: int) -> int:
    total = 0
    for back in range(len(factors)):
        total += text[max(end - back, 0)] * factors[back]
    return total & buckets - 1


@compiled_op(
    "i8[:], i8[:, :], i4[:, :], i4[:, :], i8[:], "
    "i4[:, :], i8[:, :], i8[:], f4[:], i8, i8, i8[:], i8[:], i8",
    outputs=5,
)
def find_match(
    lengths: Array,
    positions: Array,
    copies: Array,
    ends: Array,
    distances: Array,
    tokens: Array,
    factors: Array,
    least: Array,
    ties: Array,
    buckets: int,
    depth: int,
    rows: Array,
    lasts: Array,
    gained: int,
) -> None:
    for i in range(len(rows)):
        row, last, text = rows[i], lasts[i], tokens[rows[i]]
        merit, lengths[i], distance = 0.0, 0, 0
        for candidate in range(len(least)):
            end = last - distances[row]
            if candidate:
                table, hashing = ends[row, (candidate - 1) * buckets :], factors[candidate - 1]
                for known in range(last - gained, last):
                    table[_bucket(text, known, hashing, buckets)] = max(known, 0)
                end = table[_bucket(text, last, hashing, buckets)]
            run = 0
            while end < last and run < min(depth, end + 1) and text[end - run] == text[last - run]:
                run += 1
            if run >= least[candidate] and run + ties[candidate] > merit:
                merit, lengths[i], distance = run + ties[candidate], run, last - end
        period = max(distance, 1)
        for place in range(copies.shape[1]):
            distances[row], positions[i, place] = distance, last + 1 - period + place % period
            copies[i, place] = text[positions[i, place]]


@compiled_op(
    "f4[:, :, :], f4[:, :], b1[:, :], "
    "f4[:, :], f4[:, :], i8[:], i8[:], i8[:, :], i4[:, :], i8[:], i8",
    outputs=3,
)
def describe_match(
    features: Array,
    own_weights: Array,
    follows: Array,
    weights: Array,
    kinds: Array,
    rows: Array,
    lengths: Array,
    positions: Array,
    copies: Array,
    prompt_lens: Array,
    vocab: int,
) -> None:
    for i, row in enumerate(rows):
        follows[i, 0] = lengths[i] > 0
        for f in range(FEATURES):
            own_weights[i, f] = kinds[row, 0] * weights[0, f] + kinds[row, 1] * weights[1, f]
        for place, out in enumerate(features[i]):
            length, in_prompt = max(lengths[i] + place, 1), positions[i, place] < prompt_lens[row]
            out[0], out[1], out[2], out[3] = 2 / length, np.log(length), in_prompt, not in_prompt
            out[4] = np.sqrt(copies[i, place] * 16 / vocab)


@compiled_op(
    "i8[:, :], f4[:, :, :], b1[:, :], "
    "i8[:, :], i4[:, :], f4[:, :], i8[:, :], f4[:, :, :], f4[:, :], b1[:, :]",
    outputs=3,
)
def settle_contests(
    drafts: Array,
    records: Array,
    follows: Array,
    owns: Array,
    copies: Array,
    ranked: Array,
    ids: Array,
    of_match: Array,
    weights: Array,
    followed: Array,
) -> None:
    for at in range(len(ranked)):
        i, place = divmod(at, owns.shape[1])
        own, copy, record = owns[i, place], copies[i, place], records[i, place]
        follows[i, 0] = follows[i, 0] if place else followed[i, 0]
        total = in_own = in_copy = score = 0.0
        for rival in range(min(RIVALS, ranked.shape[1])):
            weight = np.exp(ranked[at, rival] - ranked[at, 0])
            total += weight
            in_own += 2 * weight * (ids[at, rival] == own)
            in_copy += 4 * weight * (ids[at, rival] == copy)
        record[OF_MATCH], record[OF_MATCH + 1] = in_own / total, 2 - in_own / total
        record[OF_MATCH + 2] = in_copy / total
        for f in range(FEATURES):
            record[f] = of_match[i, place, f] if f < OF_MATCH else record[f]
            score += record[f] * weights[i, f]
        record[SCORE], record[OWN], record[COPY] = score, own, copy
        if not follows[i, 0]:
            record[:] = 0
        follows[i, 0] &= score > 0 or own == copy
        drafts[i, place] = copy if follows[i, 0] else own


@compiled_op(
    "i8[:], f4[:, :], f4[:, :], f4[:, :], f4[:, :, :], i8[:], i8[:, :], i8[:], i8[:]", outputs=3
)
def learn_from_contests(
    copied: Array,
    weights: Array,
    seen: Array,
    kinds: Array,
    records: Array,
    rows: Array,
    drawn: Array,
    verified: Array,
    accepted: Array,
) -> None:
    gradient, count, copied[0] = np.zeros((2, FEATURES)), np.zeros(2), 0
    for i, row in enumerate(rows):
        for place in range(min(verified[i], accepted[i] + 1, drawn.shape[1])):
            record, kind = records[row, place], int(kinds[row, 1])
            copy_won = record[COPY] == drawn[i, place]
            if copy_won != (record[OWN] == drawn[i, place]):
                error = copy_won - 1 / (1 + np.exp(-record[SCORE]))
                for f in range(FEATURES):
                    gradient[kind, f] += kinds[row, kind] * record[f] * error
                count[kind] += kinds[row, kind]
                copied[0] += copy_won and record[SCORE] > 0
    for kind in range(2):
        seen[kind, 0] = min(seen[kind, 0] + count[kind], MEMORY)
        for f in range(FEATURES):
            weights[kind, f] += gradient[kind, f] / (2 + 2 * count[kind] + seen[kind, 0] / 25)


class CpuLookup(LookupKernels):
    def find(self, search: Search, rows: Tensor, last: Tensor, gained: int, k: int) -> Match:
        shape = len(rows), k
        match = Match(torch.empty_like(rows), rows.new_empty(shape), search.ends.new_empty(shape))
        tables = search.ends, search.distance, search.tokens, search.bands[:, 0]
        rules = search.least, search.ties, search.buckets, search.depth
        find_match(*match, *tables, *rules, rows, last, gained)
        return match

    def describe(
        self, trust: Trust, rows: Tensor, match: Match, prompt_lens: Tensor, vocab: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = (
            trust.weights.new_empty((*match.tokens.shape, OF_MATCH)),
            trust.weights.new_empty((len(rows), FEATURES)),
            torch.empty((len(rows), 1), dtype=torch.bool),
        )
        describe_match(*out, trust.weights, trust.kinds, rows, *match, prompt_lens, vocab)
        return out

    def settle(
        self,
        own: Tensor,
        copy: Tensor,
        ranked: Tensor,
        ids: Tensor,
        of_match: Tensor,
        weights: Tensor,
        follows: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        records = weights.new_empty((*own.shape, FEATURES + 3))
        out = torch.empty_like(own), records, torch.empty_like(follows)
        settle_contests(*out, own, copy, ranked.float(), ids, of_match, weights, follows)
        return out

    def learn(
        self, trust: Trust, rows: Tensor, drawn: Tensor, verified: Tensor, accepted: Tensor
    ) -> Tensor:
        copied = rows.new_empty(1)
        learn_from_contests(copied, *trust, rows, drawn, verified, accepted)
        return copied
