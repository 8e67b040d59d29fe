"""The text model of a checkpoint that also holds a vision tower, under the checkpoint's own name.

vLLM's classes for these need the image processor, and often its remote code, even to serve text.
"""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.utils import WeightsMapper, maybe_prefix

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.log import logger

PREFIX = "language_model."


def turn_media_off(model: ModelConfig) -> None:
    """As --language-model-only does: vLLM then gives the towers no weights and takes no media."""
    media = model.multimodal_config
    if media is None:
        return
    if media.enable_mm_embeds or media.mm_encoder_only:
        flag = "--enable-mm-embeds" if media.enable_mm_embeds else "--mm-encoder-only"
        raise ValueError(f"vllm-npu-spec serves only text. Start without {flag}.")
    if not media.language_model_only:
        media.language_model_only = True
        model.model_arch_config = model.get_model_arch_config()
        log_text_only(model)


def log_text_only(model: ModelConfig) -> None:
    logger.info("Only the text model of %s is loaded. Requests with media get a 400.", model.model)


class TextOnly(nn.Module):
    """Keeps vLLM's names for the layers, which quantized checkpoints describe them by."""

    decoder: ClassVar[Any]  # vLLM's class for the text model
    # From the checkpoint's names. Tensors that do not end up under `language_model` are skipped.
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={
            "model.language_model.": f"{PREFIX}model.",
            "lm_head.": f"{PREFIX}lm_head.",
        }
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        log_text_only(vllm_config.model_config)
        # vLLM's `with_hf_config` would check and fill in the whole config again.
        config, model = copy.copy(vllm_config), copy.copy(vllm_config.model_config)
        self.config = model.hf_config
        if hasattr(self.config, "tie_word_embeddings"):
            model.hf_text_config.tie_word_embeddings = self.config.tie_word_embeddings
        config.model_config, model.hf_config = model, model.hf_text_config
        self.language_model: VllmModule = self.decoder(
            vllm_config=config, prefix=maybe_prefix(prefix, "language_model")
        )

    def get_language_model(self) -> VllmModule:
        return self.language_model

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.language_model.embed_input_ids(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **inputs: Any) -> Any:
        return self.language_model(input_ids=input_ids, positions=positions, **inputs)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.language_model.compute_logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        named = self.hf_to_vllm_mapper.apply(weights)
        own = ((name.removeprefix(PREFIX), x) for name, x in named if name.startswith(PREFIX))
        return {PREFIX + name for name in self.language_model.load_weights(own)}
