"""The proposer for each of vLLM's speculative methods."""

from collections.abc import Callable

from vllm.config import VllmConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.spec_decode.draft_model import DraftModelProposer
from vllm_npu_spec.spec_decode.eagle import EagleProposer, MtpProposer
from vllm_npu_spec.spec_decode.ngram import NgramProposer
from vllm_npu_spec.spec_decode.proposer import Proposer
from vllm_npu_spec.state.rows import Rows

PROPOSERS: dict[str, Callable[[VllmConfig, VllmModule, Rows], Proposer]] = {
    "eagle": EagleProposer,
    "eagle3": EagleProposer,
    "mtp": MtpProposer,
    "draft_model": DraftModelProposer,
    "ngram": NgramProposer,
    "ngram_gpu": NgramProposer,
}
