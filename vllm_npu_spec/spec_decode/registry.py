"""The proposer for each speculative method."""

from pkgutil import resolve_name
from typing import get_args

from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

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
_VLLM_CONFIGS = "vllm.v1.worker.gpu.spec_decode"


def method_of(spec: SpeculativeConfig) -> str:
    return spec.custom_method or spec.method


def register_new_methods() -> None:
    """vLLM takes a method that it lacks for a draft model, or for n-grams if it has no model."""
    for method in PROPOSERS.keys() - get_args(SpeculativeMethod):
        if PROPOSERS[method].has_model:
            like = "standalone_ar.config.StandaloneARSpeculatorConfig"
        else:
            like = "ngram.config.NgramGPUSpeculatorConfig"
        register_speculative_method(method, f"{_VLLM_CONFIGS}.{like}")


register_new_methods()
