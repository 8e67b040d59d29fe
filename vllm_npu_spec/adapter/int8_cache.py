"""Which parts of the cache are kept in 8 bits: those that a setting or the checkpoint asks for."""

from vllm.config import VllmConfig

from vllm_npu_spec.adapter.settings import Settings, switch
from vllm_npu_spec.decisions import Int8Cache
from vllm_npu_spec.log import logger
from vllm_npu_spec.models.shapes import shape_of
from vllm_npu_spec.ops.int8_cache import TILE


def choose_int8_cache(config: VllmConfig, settings: Settings) -> Int8Cache:
    model, contents = config.model_config, config.quant_config and config.quant_config.contents
    stored = (contents.int8_keys, contents.int8_index) if contents else (False, False)
    shape = shape_of(model, config)
    if not shape.indexer or shape.latent_size % TILE:
        if settings.int8_cache:
            raise ValueError(
                f"npu_spec.int8_cache needs sparse attention, as in GLM-5, and {model.model} has "
                "another kind. Drop the setting."
            )
        if any(stored) and settings.int8_cache is None:
            logger.warning_once(
                "%s has scales for an int8 KV cache (C8), which vllm-npu-spec keeps only for "
                "sparse attention. This cache stays in %s. That costs no accuracy, but up to %d "
                "times the cache memory for a token, so as few as %d%% as many tokens fit.",
                *(model.model, str(model.dtype).removeprefix("torch.")),
                *(model.dtype.itemsize, 100 // model.dtype.itemsize),
            )
        return Int8Cache()
    flags = (switch(config, key) for key in ("enable_sparse_sfa_c8", "enable_sparse_li_c8"))
    latents, index = (
        next(wish for wish in (settings.int8_cache, *wishes) if wish is not None)
        for wishes in zip(flags, stored, strict=True)
    )
    if parts := [name for name, on in (("latents", latents), ("indexer keys", index)) if on]:
        logger.info(
            "The cache keeps its %s in int8. npu_spec.int8_cache: false turns that off.",
            " and ".join(parts),
        )
    return Int8Cache(latents, index, contents.int8_index_layers if contents else frozenset())
