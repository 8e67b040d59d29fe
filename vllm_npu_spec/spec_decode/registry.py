"""The proposer for each of vLLM's speculative methods."""

from vllm_npu_spec.spec_decode.block import BlockProposer
from vllm_npu_spec.spec_decode.draft_model import DraftModelProposer
from vllm_npu_spec.spec_decode.eagle import EagleProposer
from vllm_npu_spec.spec_decode.mtp import MtpProposer
from vllm_npu_spec.spec_decode.ngram import NgramProposer
from vllm_npu_spec.spec_decode.proposer import Proposer

PROPOSERS: dict[str, type[Proposer]] = {
    "eagle": EagleProposer,
    "eagle3": EagleProposer,
    "mtp": MtpProposer,
    "dflash": BlockProposer,
    "dspark": BlockProposer,
    "draft_model": DraftModelProposer,
    "ngram": NgramProposer,
    "ngram_gpu": NgramProposer,
}
