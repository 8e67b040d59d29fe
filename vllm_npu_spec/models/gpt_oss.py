"""gpt-oss: attention sinks, and experts with biases, which are published in MXFP4."""

from collections.abc import Iterable, Iterator
from copy import copy

from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm.config import VllmConfig
from vllm.model_executor.models import gpt_oss

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.ops.reference import CLAMP

Weights = Iterable[tuple[str, Tensor]]


def _widened(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """bfloat16 holds each value exactly. A matrix's blocks and its scales come in any order."""
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in weights:
        matrix, _, part = name.rpartition("_")
        if part not in ("blocks", "scales"):
            yield name, tensor
            continue
        waiting.setdefault(matrix, {})[part] = tensor
        if len(waiting[matrix]) == 2:
            yield matrix, convert_moe_packed_tensors(**waiting.pop(matrix))


class GptOssForCausalLM(gpt_oss.GptOssForCausalLM):
    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config, prefix)
        self.model.config = copy(self.model.config)  # vLLM picks its loading code by this.
        vars(self.model.config).pop("quantization_config", None)

    def load_weights(self, weights: Weights) -> set[str]:
        return super().load_weights(_widened(weights))


def configure(config: VllmConfig) -> None:
    model = config.model_config
    if getattr(model.hf_config, "swiglu_limit", CLAMP) != CLAMP:
        raise ValueError(f"{model.model} has a swiglu_limit other than {CLAMP}. Use another model.")


FAMILY = Family(targets={"GptOssForCausalLM": GptOssForCausalLM}, configure=configure)
