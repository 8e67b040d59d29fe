"""Kimi-K2.5, whose text model is DeepSeek-V3."""

from typing import Any

from vllm.model_executor.models import kimi_k25
from vllm.model_executor.models.utils import WeightsMapper
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import BaseProcessingInfo

from vllm_npu_spec.models.family import PROJECTIONS, Family


class ProcessingInfo(kimi_k25.KimiK25ProcessingInfo):
    """vLLM's loads the image processor at once, so no checkpoint without one could serve text."""

    def __init__(self, ctx: Any) -> None:
        BaseProcessingInfo.__init__(self, ctx)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("hf_", "media_", "image_")):
            super().__init__(self.ctx)
        return object.__getattribute__(self, name)


@MULTIMODAL_REGISTRY.register_processor(
    kimi_k25.KimiK25MultiModalProcessor,
    info=ProcessingInfo,
    dummy_inputs=kimi_k25.KimiK25DummyInputsBuilder,
)
class KimiK25ForConditionalGeneration(kimi_k25.KimiK25ForConditionalGeneration):
    # As transformers saves them, and then as it holds them.
    hf_to_vllm_mapper = kimi_k25.KimiK25ForConditionalGeneration.hf_to_vllm_mapper | WeightsMapper(
        orig_to_new_prefix={
            "language_model.model.blocks.": "language_model.model.layers.",
            "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
            "model.mm_projector.": "mm_projector.",
            "model.language_model.": "language_model.model.",
            "lm_head.": "language_model.lm_head.",
        }
    )


FAMILY = Family(
    expert_parts=PROJECTIONS,
    targets={
        "KimiK25ForConditionalGeneration": KimiK25ForConditionalGeneration,
        "Kimi_K25ForConditionalGeneration": KimiK25ForConditionalGeneration,  # transformers' name
    },
)
