"""Prompt lookup alone: draft what followed the text's last tokens when they came before."""

from math import isqrt

from vllm.config import VllmConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.spec_decode.matches import Matches
from vllm_npu_spec.spec_decode.proposer import Drafting, Drafts, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Request, Rows


class NgramProposer(Proposer):
    has_model = False

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        spec = config.speculative_config
        shortest, longest = spec.prompt_lookup_min, spec.prompt_lookup_max
        middle = min(isqrt(shortest * longest) + 1, longest)
        self.matches = Matches(rows, tuple(sorted({shortest, middle, longest})))

    def admit(self, request: Request) -> None:
        self.matches.admit(request)

    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, graph_params: RoleParams
    ) -> Drafts:
        k = drafting.num_drafts
        match = self.matches.find(verified.emitting, verified.computed, batch.k + 1, k)
        return Drafts(match.tokens, (match.length > 0) * k)
