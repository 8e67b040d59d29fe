"""What ranks must agree on before a step, so that their collectives match."""

from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed import get_dp_group, get_tp_group

NO_GRAPH = 1 << 30  # segments


class RankBatch(NamedTuple):
    """What a rank has to run. An idle rank asks for nothing, and so never limits the others."""

    k: int = 0
    decodes: int = 0
    prefills: int = 0
    prefill_tokens: int = 0
    segments: int = 0  # that it would take in a graph
    needs_drafts: int = 0  # 1 if anybody will read its drafts
    stale_graphs: int = 0  # 1 if its weights have moved since they were captured
    update_waits: int = 0  # 1 if it has new weights, which all ranks must apply at once
    unfit: int = 0  # 1 if its weights must not generate

    def padded(self, k: int) -> tuple[int, int]:
        """Tokens and requests when every decode verifies k drafts; an idle rank runs one."""
        decodes = self.decodes if self.decodes or self.prefills else 1
        return decodes * (k + 1) + self.prefill_tokens, decodes + self.prefills


def gather_batches(own: RankBatch, summand: np.ndarray) -> tuple[list[RankBatch], np.ndarray]:
    """From all data-parallel ranks, with the sum of their `summand`s. Over the host's network."""
    group = get_dp_group()
    table = np.zeros((group.world_size, len(own) + len(summand)))
    table[group.rank_in_group] = [*own, *summand]
    torch.distributed.all_reduce(torch.from_numpy(table), group=group.cpu_group)
    batches, summands = np.split(table, [len(own)], 1)
    return [RankBatch(*row) for row in batches.astype(int).tolist()], summands.sum(0)


def from_first_rank(value: int) -> int:
    """Only the first tensor-parallel rank reads results, so it decides for the others."""
    group = get_tp_group()
    if group.world_size == 1:
        return value
    box = torch.tensor([value])
    torch.distributed.broadcast(box, group.first_rank, group=group.cpu_group)
    return int(box)
