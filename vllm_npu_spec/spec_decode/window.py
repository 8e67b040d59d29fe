"""A window on the drafter's attention. A head fades on texts longer than those it learned from."""

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.declarations import stateful_layers
from vllm_npu_spec.log import logger
from vllm_npu_spec.models.heads.configs import saved_config
from vllm_npu_spec.models.registry import HEADS
from vllm_npu_spec.models.shapes import is_latent
from vllm_npu_spec.spec_decode.registry import method_of, proposer_of

SHORTEST = 16  # A block drafter's queries must see their block.


def choose_window(config: VllmConfig, asked: int | None) -> int | None:
    """`asked` is the setting: None for the default, and 0 for no window."""
    obstacle = _obstacle(config)
    if asked and obstacle:
        raise ValueError(f"npu_spec.draft_window does not work {obstacle}. Remove it.")
    if asked and asked < SHORTEST:
        raise ValueError(f"npu_spec.draft_window is {asked}. Give at least {SHORTEST}, or 0.")
    if asked is not None or obstacle:
        return asked or None
    window = _trained_length(config.speculative_config)
    if window:
        logger.info(
            "The head attends to the last %d tokens, as its config ends there. "
            "npu_spec.draft_window changes that.",
            window,
        )
    return window


def _obstacle(config: VllmConfig) -> str | None:
    spec = config.speculative_config
    if spec is None or not proposer_of(method_of(spec)).has_model:
        return "without a drafter that has attention"
    if is_latent(spec.draft_model_config):
        return "for a drafter with latent attention (MLA)"
    if config.parallel_config.decode_context_parallel_size > 1:
        return "under --decode-context-parallel-size"
    return None


def _trained_length(spec: SpeculativeConfig) -> int | None:
    """Most trainers copy the target's length into a head, and then it says nothing.

    A language model is left alone, as it needs the first tokens of a text in view.
    """
    if spec.method not in HEADS or spec.method == "mtp":
        return None
    saved, key = saved_config(spec.draft_model_config), "max_position_embeddings"
    length = (saved.get("transformer_layer_config") or saved).get(key)
    target = spec.target_model_config
    limit = min(getattr(target.hf_text_config, key, 0), target.max_model_len)
    return length if length and SHORTEST <= length < limit else None


def narrow_window(drafter: VllmModule, window: int | None) -> None:
    for layer in stateful_layers(drafter).values():
        if window and layer.pages:
            layer.pages = layer.pages._replace(window=min(window, layer.pages.window or window))
