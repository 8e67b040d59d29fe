"""Prompts that vLLM lets through for a model with a tower, and that no step could serve."""

from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError


def check_prompt(prompt: Any, config: VllmConfig) -> None:
    model, limits = config.model_config, config.scheduler_config
    if not model.is_multimodal_model:
        return
    text = np.array(prompt.get("prompt_token_ids") or [0])
    for place in (x for places in (prompt.get("mm_placeholders") or {}).values() for x in places):
        text[place.offset :][: place.length] = 0
        if (
            limits.disable_chunked_mm_input
            and 0 < limits.long_prefill_token_threshold < place.length
        ):
            raise VLLMValidationError(
                f"A picture of {place.length} tokens must be computed in one step. Raise the "
                "server's --long-prefill-token-threshold.",
                parameter="prompt",
            )
    if (largest := text.max()) >= model.get_vocab_size():
        raise VLLMValidationError(
            f"Token id {largest} is out of the text model's vocabulary. Remove it.",
            parameter="prompt",
        )
