"""Prompt lookup: draft what followed the text's last tokens when they came before."""

import torch
from vllm.config import VllmConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.ops import flat
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.spec_decode.proposer import Drafting, Drafts, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Rows


class NgramProposer(Proposer):
    """Takes the longest match, and of those the earliest."""

    has_model = False

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        self.rows = rows
        self.shortest = config.speculative_config.prompt_lookup_min
        self.longest = config.speculative_config.prompt_lookup_max

    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, graph_params: RoleParams
    ) -> Drafts:
        tokens, last, kernels = self.rows.tokens, verified.computed, self.rows.device.kernels
        length, end = kernels.longest_match(tokens, batch.idx_mapping, last, self.longest)
        # A match near the end runs out of text; carry on with the period that it shows.
        period = (last - end).clamp(min=1)[:, None]
        ahead = torch.arange(drafting.num_drafts, device=tokens.device) % period
        drafts = flat.read(tokens, batch.idx_mapping[:, None], end[:, None] + 1 + ahead)
        return Drafts(drafts, (length >= self.shortest) * drafting.num_drafts)
