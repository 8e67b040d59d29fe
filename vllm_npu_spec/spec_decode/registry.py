"""The proposer for each speculative method. vLLM imports this file early, so they load late."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, get_args

from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

if TYPE_CHECKING:
    from vllm_npu_spec.spec_decode.proposer import Proposer

PROPOSERS = {
    "eagle": "eagle:EagleProposer",
    "eagle3": "eagle:EagleProposer",
    "mtp": "mtp:MtpProposer",
    "dflash": "block:BlockProposer",
    "dspark": "block:BlockProposer",
    "draft_model": "draft_model:DraftModelProposer",
    "ngram": "ngram:NgramProposer",
    "ngram_gpu": "ngram:NgramProposer",
    "extract_hidden_states": "extraction:Extractor",
}


def method_of(spec: SpeculativeConfig) -> str:
    return spec.custom_method or spec.method


def proposer_of(method: str) -> "type[Proposer]":
    return resolve_name(f"{__package__}.{PROPOSERS[method]}")


def register_new_methods() -> None:
    """The `vllm.general_plugins` entry point, for the methods that vLLM lacks."""
    for method in PROPOSERS.keys() - get_args(SpeculativeMethod):
        if proposer_of(method).has_model:
            like = "standalone_ar.config.StandaloneARSpeculatorConfig"
        else:
            like = "ngram.config.NgramGPUSpeculatorConfig"
        register_speculative_method(method, f"vllm.v1.worker.gpu.spec_decode.{like}")
