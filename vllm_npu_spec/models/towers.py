"""Which media a checkpoint is served with, and which of its modules encode them."""

from collections.abc import Iterable, Iterator
from functools import partial

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.log import logger

PICTURES = ("image", "video", "vision_chunk")  # vLLM's modalities
SEEN_WHOLE = ("gemma3",)  # In these, a picture's tokens all attend to each other.


def tower_modules(model: VllmModule) -> set[nn.Module]:
    names = getattr(model, "_tower_model_names", ())
    return {layer for name in names for layer in model.get_submodule(name).modules()}


def accept_flat_names(model: VllmModule) -> None:
    """transformers 5 saves a CLIP or SigLIP tower without the `vision_model` that vLLM expects."""

    def load(tower: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        named = ((f"vision_model.{name.removeprefix('vision_model.')}", x) for name, x in weights)
        return AutoWeightsLoader(tower).load_weights(named)

    for tower in tower_modules(model):
        if hasattr(tower, "vision_model") and not hasattr(tower, "load_weights"):
            vars(tower)["load_weights"] = partial(load, tower)


def configure_media(config: VllmConfig) -> None:
    """A checkpoint whose pictures cannot be served still serves text."""
    model, media = config.model_config, config.model_config.multimodal_config
    if media is None:
        return
    flags = {
        "--enable-mm-embeds": media.enable_mm_embeds,
        "--mm-encoder-only": media.mm_encoder_only,
        "--video-pruning-rate": media.is_multimodal_pruning_enabled(),
        "--mm-encoder-attn-dtype": media.mm_encoder_attn_dtype,
        "--mm-tensor-ipc": media.mm_tensor_ipc != "direct_rpc",
        "--mm-ipc-gpu-memory-gb": media.mm_ipc_gpu_memory_gb,
    }
    for flag in (flag for flag, is_set in flags.items() if is_set):
        raise ValueError(f"vllm-npu-spec does not support {flag}. Start without it.")
    if not model.supports_multimodal_inputs:
        return
    modalities = MULTIMODAL_REGISTRY.get_processing_info(model).supported_mm_limits
    for name in modalities.keys() - PICTURES:
        if media.get_limit_per_prompt(name):
            logger.info("vllm-npu-spec takes no %s. Requests with it get a 400.", name)
            media.limit_per_prompt = type(media)(limit_per_prompt={name: 0}).limit_per_prompt | {
                other: limit for other, limit in media.limit_per_prompt.items() if other != name
            }
    for obstacle in _obstacles(model) if model.supports_multimodal_inputs else ():
        logger.warning("%s serves only text, as %s.", model.model, obstacle)
        return turn_media_off(model)
    config.scheduler_config.disable_chunked_mm_input |= model.is_mm_prefix_lm


def turn_media_off(model: ModelConfig) -> None:
    """As --language-model-only does."""
    if (media := model.multimodal_config) and not media.language_model_only:
        media.language_model_only = True
        model.model_arch_config = model.get_model_arch_config()
        vars(model).pop("is_mm_prefix_lm", None)


def _obstacles(model: ModelConfig) -> Iterator[str]:
    if model.is_mm_prefix_lm and model.hf_config.model_type not in SEEN_WHOLE:
        yield "vllm-npu-spec cannot compute its bidirectional attention over a picture"
    if model.uses_mrope and model.mrope_num_dims != 3:
        yield "vllm-npu-spec lacks its rotary positions for a picture"
    try:
        MULTIMODAL_REGISTRY.create_processor(model).info.get_hf_processor()
    except Exception as error:  # Many exports of a text model leave its files out.
        reason = str(error).strip().partition("\n")[0]
        yield f"its image processor does not load ({type(error).__name__}: {reason})"
