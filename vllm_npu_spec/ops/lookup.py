"""Prompt lookup's kernels, in plain torch. B counts segments, D decodes, R rows and F features."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_npu_spec.ops import flat

RIVALS = 8  # the drafter's best tokens, over which its probabilities are taken
# Of the match: that it is short, that it is long, that it is in the prompt, and that it is not.
# Of the copy: how rare a token it is, going by its id. Drafters know the rare ones least.
# Of the drafter: its belief in its own token, its doubt in that, and its belief in the copy.
# None is negative, and the weights start at 0. So a drafter that is never wrong is never overruled.
OF_MATCH, FEATURES = 5, 8
SCORE, OWN, COPY = range(FEATURES, FEATURES + 3)  # in a contest's record, after the features
# A step of learning shrinks with the contests seen, up to so many. Then it follows the traffic.
MEMORY = 1000


class Search(NamedTuple):
    """A hash table for each size of n-gram. The candidates are the last match, then each table."""

    ends: Tensor  # [R, tables * buckets] int32: where the n-gram of each entry last ended
    distance: Tensor  # [R]: back to the last match, which is followed though its n-grams recur
    tokens: Tensor  # [R, length] int32
    bands: Tensor  # [tables, n, width]: the factors that hash an n-gram ending so far back
    back: Tensor  # [width]: 0, 1, 2 and so on
    table_starts: Tensor  # [tables, 1]
    least: Tensor  # [candidates]: the shortest match that counts
    ties: Tensor  # [candidates] float32: who wins among equal lengths
    buckets: int
    depth: int  # the tokens of a match that are compared


class Match(NamedTuple):
    length: Tensor  # [B] int64; 0 if there is none
    positions: Tensor  # [B, k] int64: of the tokens that followed it
    tokens: Tensor  # [B, k] int32


class Trust(NamedTuple):
    """A logistic regression for greedy requests, and one for those that sample."""

    weights: Tensor  # [2, F]
    seen: Tensor  # [2, 1]: the contests that each has learned from
    kinds: Tensor  # [R, 2]: which a row is
    records: Tensor  # [R, K, F + 3]: the contest behind each of a row's drafts, or zeros


class LookupKernels:
    def find(self, search: Search, rows: Tensor, last: Tensor, gained: int, k: int) -> Match:
        """The longest match of the texts that end at `last` [B], and the `k` tokens after it.

        It first enters each text's `gained` tokens before that one.
        """
        tokens, back, depth = search.tokens, search.back, search.depth
        row, last = rows[:, None], last[:, None]
        recent = (last - back).clamp(min=0)  # positions, from the last one backwards
        tail = flat.read(tokens, row, recent)
        hashes = (tail[:, None, None] * search.bands[:, : gained + 1]).sum(-1)
        places = (hashes & search.buckets - 1) + search.table_starts  # [B, tables, 1 + gained]

        # Writes to one entry must agree: a device keeps any of them, and ranks must draft alike.
        known = places[..., 1:]
        shared = known[..., None] == known[..., None, :]
        latest = (shared * recent[:, None, None, 1 : gained + 1]).amax(-1)
        flat.write(search.ends, row[..., None], known, latest)
        if not k:
            return Match(torch.zeros_like(rows), recent[:, :0], tail[:, :0])

        followed = last - search.distance.index_select(0, rows)[:, None]
        ends = torch.cat([followed, flat.read(search.ends, row, places[..., 0])], 1)
        before = ends[..., None] - back[:depth]
        same = flat.read(tokens, row[..., None], before.clamp(min=0)) == tail[:, None, :depth]
        lengths = ((~same | (before < 0)).float().cumsum(-1) == 0).sum(-1)
        lengths = lengths * ((lengths >= search.least) & (ends < last))
        best = (lengths + search.ties).argmax(1, keepdim=True)
        length, end = lengths.gather(1, best), ends.gather(1, best)
        distance = (last - end) * (length > 0)
        search.distance.index_copy_(0, rows, distance[:, 0])

        # A match near the end runs out of text; carry on with the period that it shows.
        period = distance.clamp(min=1)
        positions = last + 1 - period + back[:k] % period
        return Match(length[:, 0], positions, flat.read(tokens, row, positions))

    def describe(
        self, trust: Trust, rows: Tensor, match: Match, prompt_lens: Tensor, vocab: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The features [B, k, OF_MATCH], the weights [B, F], and if there is a match [B, 1]."""
        ahead = torch.arange(match.tokens.shape[1], device=rows.device)
        length = (match.length[:, None] + ahead).clamp(min=1).float()
        in_prompt = (match.positions < prompt_lens.index_select(0, rows)[:, None]).float()
        rarity = (match.tokens * (16 / vocab)).sqrt()
        of_match = torch.stack([2 / length, length.log(), in_prompt, 1 - in_prompt, rarity], -1)
        weights = (trust.kinds.index_select(0, rows)[..., None] * trust.weights).sum(1)
        return of_match, weights, match.length[:, None] > 0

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
        """Choose between `own` and `copy`, [B, n] each, while the drafts follow the match.

        `ranked` and `ids` are the drafter's falling logits, [B * n, any]. Return the drafts, their
        records, and if they still follow.
        """
        pair = torch.stack([own, copy], -1)
        rivals = ids[:, None, :RIVALS] == pair.view(-1, 2, 1)
        beliefs = (rivals * ranked[:, None, :RIVALS].float().softmax(-1)).sum(-1)
        in_own, in_copy = (2 * beliefs).view(pair.shape).split(1, -1)
        features = torch.cat([of_match, in_own, 2 - in_own, 2 * in_copy], -1)
        score = (features * weights[:, None]).sum(-1)

        keeps = (score > 0) | (own == copy)
        if own.shape[1] > 1:
            departures = (~keeps).float()
            follows = follows & (departures.cumsum(1) == departures)
        copies = follows & keeps
        record = torch.cat([features, score[..., None], pair.float()], -1)  # Ids stay exact.
        return torch.where(copies, copy, own), record * follows[..., None], copies[:, -1:]

    def learn(
        self, trust: Trust, rows: Tensor, drawn: Tensor, verified: Tensor, accepted: Tensor
    ) -> Tensor:
        """From the target's tokens [D, k]. Return [1]: how many accepted drafts were copies."""
        records = trust.records.index_select(0, rows)[:, : drawn.shape[1]]
        place = torch.arange(drawn.shape[1], device=drawn.device)
        reached = place < torch.minimum(verified, accepted + 1)[:, None]
        own_won, copy_won = (records[..., OWN:] == drawn[..., None]).unbind(-1)
        decided, score = reached & (own_won != copy_won), records[..., SCORE]

        errors = (copy_won.float() - score.sigmoid()) * decided
        kinds = trust.kinds.index_select(0, rows)[..., None]
        gradient = (kinds * (records[..., :FEATURES] * errors[..., None]).sum(1)[:, None]).sum(0)
        count = (kinds * decided.sum(1)[:, None, None]).sum(0)
        trust.seen.add_(count).clamp_(max=MEMORY)
        trust.weights.add_(gradient / (2 + 2 * count + trust.seen / 25))
        return (decided & copy_won & (score > 0)).sum()[None]
