"""Prompt lookup: draft what followed the text's last tokens when they came before."""

import torch
import torch.nn.functional as F
from vllm.config import VllmConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices.graph import RoleParams
from vllm_npu_spec.spec_decode.proposer import Drafts, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class NgramProposer(Proposer):
    """Takes the longest match, and of those the earliest."""

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        self.rows = rows
        self.shortest = config.speculative_config.prompt_lookup_min
        self.longest = config.speculative_config.prompt_lookup_max

    def propose(self, batch: Batch, verified: Verified, params: RoleParams) -> Drafts:
        text, last = self.rows.tokens[batch.rows], verified.computed[:, None]
        width = text.shape[1]
        matching = torch.arange(width, device=text.device) < last  # by where a match ends
        lengths = torch.zeros_like(text, dtype=torch.float32)
        for back in range(min(self.longest, width)):
            same = text == text.gather(1, (last - back).clamp(min=0))
            matching = matching & F.pad(same[:, : width - back], (back, 0))
            lengths += matching
        length, end = lengths.max(1, keepdim=True)
        # A match near the end runs out of text; carry on with the period that it shows.
        ahead = torch.arange(batch.k, device=text.device) % (last - end).clamp(min=1)
        count = (length[:, 0] >= self.shortest) * batch.k
        return Drafts(text.gather(1, end + 1 + ahead), count)
