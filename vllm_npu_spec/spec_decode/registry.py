"""The proposer for each of vLLM's speculative methods."""

from pkgutil import resolve_name

from vllm_npu_spec.spec_decode.proposer import Proposer

_CLASSES = {
    "eagle": "eagle:EagleProposer",
    "eagle3": "eagle:EagleProposer",
    "mtp": "mtp:MtpProposer",
    "dflash": "block:BlockProposer",
    "dspark": "block:BlockProposer",
    "draft_model": "draft_model:DraftModelProposer",
    "ngram": "ngram:NgramProposer",
    "ngram_gpu": "ngram:NgramProposer",
}
PROPOSERS: dict[str, type[Proposer]] = {
    method: resolve_name(f"{__package__}.{name}") for method, name in _CLASSES.items()
}
