"""Only text is served, also from a checkpoint that holds a vision or audio tower."""

from typing import Any

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError

# The types of a message's parts, in the chat, responses and messages APIs.
MEDIA_PARTS = (
    *("image", "image_url", "input_image", "image_embeds"),
    *("audio_url", "input_audio", "audio_embeds"),
    *("video_url", "video_embeds"),
)


def check_prompt(prompt: Any, model: ModelConfig) -> None:
    """For a model with a tower, vLLM lets through placeholder ids that have no embedding."""
    if not model.is_multimodal_model:
        return
    if (largest := max(prompt.get("prompt_token_ids") or [0])) >= model.get_vocab_size():
        raise VLLMValidationError(
            f"Token id {largest} is out of the text model's vocabulary. Remove it.",
            parameter="prompt",
        )


def find_media(content: Any) -> str | None:
    """The type of the first part that is not text, in a request's messages."""
    pending = [content]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending.extend(reversed(item))
        elif isinstance(item, dict):
            # A chat part may leave out its type, and have only the key of that name.
            kinds = [item["type"]] if "type" in item else list(item)
            if found := [kind for kind in kinds if kind in MEDIA_PARTS]:
                return found[0]
            pending.extend(item.get(key) for key in ("output", "content", "input", "messages"))
    return None


def explain_media(request: Any, refusal: Any) -> None:
    """vLLM refuses media itself, but blames the model or a flag that would not help here."""
    if kind := find_media(request):
        refusal["error"]["message"] = (
            f"The request has a part of type {kind}, but vllm-npu-spec serves only text: it does "
            "not load a checkpoint's vision or audio tower. Send the request without that part."
        )
