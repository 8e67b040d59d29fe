"""Load a checkpoint of the running model into host memory, with every check of a start-up."""

from collections.abc import Iterable
from copy import copy

from torch import Tensor
from vllm.config import ModelConfig, VllmConfig, replace, set_current_vllm_config
from vllm.transformers_utils.config import get_config

from vllm_npu_spec.loading.quantization.loader import LOAD_FORMAT
from vllm_npu_spec.runner.assembly import Models, read_models
from vllm_npu_spec.spec_decode.registry import method_of, proposer_of
from vllm_npu_spec.state.rows import Rows

# Training tools rewrite these keys of a config, and no layer reads them.
FREE_KEYS = (
    "_token_id",
    "dropout",
    "dtype",
    "use_cache",
    "_version",
    "_name_or_path",
    "_loss_coef",
)


def stage(
    engine: VllmConfig,
    running: Models,
    rows: Rows,
    path: str,
    with_drafter: bool,
    weights: Iterable[tuple[str, Tensor]] | None = None,
) -> Models:
    """`weights` take the place of the checkpoint's files."""
    config = _on_host(engine, weights)
    if path != config.model_config.model:
        _check_config(config.model_config, path)
        _point_to(config, path)
    with set_current_vllm_config(config):
        staged = read_models(config, rows, with_drafter)
    for own, new in zip(running.shapes, staged.shapes, strict=False):
        if differing := own.items() ^ new.items():
            raise ValueError(
                f"It has another layout than the running model, as in {min(differing)[0]}. "
                "Restart the engine on it."
            )
    if hasattr(staged.target, "tower_fault") and not hasattr(running.target, "tower_fault"):
        raise ValueError(f"{staged.target.tower_fault} Restart the engine on it.")
    return staged


def can_stage_drafter(config: VllmConfig) -> bool:
    """Building a replicated one makes new process groups, and the graphs hold the old."""
    spec = config.speculative_config
    if not (spec and spec.draft_model_config and proposer_of(method_of(spec)).has_model):
        return False
    ranks = spec.draft_parallel_config.tensor_parallel_size
    return ranks == config.parallel_config.tensor_parallel_size


def drafter_depends(config: VllmConfig) -> bool:
    """Whether it is stored with the target, or holds the target's rotation."""
    quantized = config.quant_config
    return can_stage_drafter(config) and (
        config.speculative_config.draft_model_config.model == config.model_config.model
        or bool(quantized and quantized.contents.rotated)
    )


def _on_host(config: VllmConfig, weights: Iterable[tuple[str, Tensor]] | None) -> VllmConfig:
    """A config whose models are built in host memory, and stay out of the engine's registries."""
    config, load = copy(config), config.load_config
    compilation = config.compilation_config = copy(config.compilation_config)
    compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
    if weights is not None or load.load_format == "dummy":
        given = {"weights": weights}
        load = replace(load, load_format=LOAD_FORMAT, model_loader_extra_config=given)
    config.load_config = replace(load, device="cpu")
    if config.speculative_config:
        config.speculative_config = copy(config.speculative_config)
        config.speculative_config.draft_load_config = None
    return config


def _point_to(config: VllmConfig, path: str) -> None:
    def moved(model: ModelConfig) -> ModelConfig:
        model = copy(model)
        model.model, model.model_weights, model.revision = path, "", None
        return model

    spec, target = config.speculative_config, config.model_config
    config.model_config = moved(target)
    if spec and spec.draft_model_config and spec.draft_model_config.model == target.model:
        spec.model, spec.draft_model_config = path, moved(spec.draft_model_config)
    if config.quant_config:
        config.quant_config = copy(config.quant_config)
        config.quant_config.maybe_update_config(path, get_config(path, target.trust_remote_code))


def _check_config(model: ModelConfig, path: str) -> None:
    """The layers were built from the first checkpoint's config."""
    old, new = (
        get_config(source, model.trust_remote_code, revision).get_text_config().to_dict()
        for source, revision in ((model.model, model.revision), (path, None))
    )
    for key in sorted(old.keys() & new.keys() - {"quantization_config", "architectures"}):
        if old[key] != new[key] and not key.endswith(FREE_KEYS):
            raise ValueError(
                f"Its config has {key}={new[key]!r}, and the running model {old[key]!r}. Restart "
                "the engine on it."
            )
