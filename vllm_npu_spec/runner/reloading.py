"""Give a running engine the weights of another checkpoint of the same model."""

from collections.abc import Iterable
from copy import copy
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig, VllmConfig, replace, set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.transformers_utils.config import get_config

from vllm_npu_spec.loading.quantization.loader import LOAD_FORMAT
from vllm_npu_spec.loading.refill import refill
from vllm_npu_spec.runner.assembly import Models, read_models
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


class Reloader:
    is_incomplete = False  # An update failed after it had begun to write.

    def __init__(self, config: VllmConfig, models: Models, rows: Rows) -> None:
        self.config, self.models, self.rows = config, models, rows
        self.path: str = config.model_config.model

    def reload(self, weights: Iterable[tuple[str, Tensor]] | None, path: str | None) -> bool:
        """Return whether the graphs still hold. After a ValueError, nothing has changed."""
        path, staged, fault = path or self.path, None, None
        try:
            staged = self._stage(weights, path)
        except Exception as error:
            fault = str(error) or repr(error)
        if faults := [each for each in _from_all_ranks(fault) if each]:
            source = path if weights is None else "the given tensors"
            raise ValueError(f"Cannot reload from {source}, so the weights stay. {faults[0]}")
        assert staged
        device, self.is_incomplete = self.rows.device, True
        device.synchronize()
        in_place = refill(self.models.modules, staged.modules, staged.packer, device.torch_device)
        self.is_incomplete, self.path = False, path
        return all(_from_all_ranks(in_place))

    def _stage(self, weights: Iterable[tuple[str, Tensor]] | None, path: str) -> Models:
        config = _on_host(self.config, weights)
        if path != config.model_config.model:
            _check_config(config.model_config, path)
            _point_to(config, path)
        with set_current_vllm_config(config):
            with_drafter = weights is None and _drafter_depends(self.config)
            staged = read_models(config, self.rows, with_drafter)
        for own, new in zip(self.models.shapes, staged.shapes, strict=False):
            if differing := own.items() ^ new.items():
                raise ValueError(
                    f"It has another layout than the running model, as in {min(differing)[0]}. "
                    "Restart the engine on it."
                )
        return staged


def _from_all_ranks(value: Any) -> list[Any]:
    group = get_tp_group()
    values = [None] * group.world_size
    torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def _drafter_depends(config: VllmConfig) -> bool:
    """Whether it is stored with the target, or holds the target's rotation."""
    spec, quantized = config.speculative_config, config.quant_config
    if not (spec and spec.draft_model_config) or spec.draft_model_config is config.model_config:
        return False
    # Building a replicated one makes new process groups, and the graphs hold the old.
    ranks = spec.draft_parallel_config.tensor_parallel_size
    return ranks == config.parallel_config.tensor_parallel_size and (
        spec.draft_model_config.model == config.model_config.model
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
