"""Find the parameters that a checkpoint does not fill.

vLLM's own check goes by names, and exempts linear layers, experts and quantized models. Here each
parameter is filled with a marker before loading, which also shows one missing shard or expert.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig, replace
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    DefaultModelLoader,
    RunaiModelStreamerLoader,
    get_model_loader,
    get_model_loader_cls,
    register_model_loader,
)

from vllm_npu_spec.log import logger
from vllm_npu_spec.models.family import MissingWeights
from vllm_npu_spec.models.towers import accept_flat_names, tower_modules

CHECKED_FORMAT = "checked"
# In every byte, this is over 60,000 as a float or an int32. As an int8 it is 123, which a weight
# may be, so a row of a matrix counts as unloaded only if all of its first columns have the marker.
MARKER_BYTE, COLUMNS = 0x7B, 64
MOST_NAMES = 8  # in an error


def check_loaded(model: nn.Module) -> None:
    """For a head, call it once the head has taken the layers that it shares with its target."""
    names = [name for name, x in model.named_parameters() if getattr(x, "is_unloaded", False)]
    if names:
        raise MissingWeights(some_of(names))


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(names[:MOST_NAMES]) + more


@contextmanager
def checked_loading(config: VllmConfig) -> Iterator[None]:
    """vLLM loads a head itself, so the check has to reach it as a load format."""
    spec, load = config.speculative_config, config.load_config
    draft_load = spec and spec.draft_load_config
    config.load_config = _checked(load)
    if draft_load:
        spec.draft_load_config = _checked(draft_load)
    try:
        yield
    finally:
        config.load_config = load
        if draft_load:
            spec.draft_load_config = draft_load


def _checked(load: LoadConfig) -> LoadConfig:
    """The other loaders make dummy weights, or restore a model that vLLM has loaded before."""
    if not issubclass(get_model_loader_cls(load), DefaultModelLoader | RunaiModelStreamerLoader):
        return load
    return replace(load, load_format=CHECKED_FORMAT, model_loader_extra_config={"reader": load})


@register_model_loader(CHECKED_FORMAT)
class CheckedLoader(BaseModelLoader):
    """Wraps the loader that reads the files."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        self.reader: Any = get_model_loader(load_config.model_loader_extra_config["reader"])
        self.reader.enable_weights_track = False

    def download_model(self, model_config: ModelConfig) -> None:
        self.reader.download_model(model_config)

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        model = self.reader.create_model(vllm_config, model_config, prefix)
        accept_flat_names(model)
        return model

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        for parameter in required(model):
            parameter.data.fill_(marker_of(parameter.dtype))
        self.reader.load_weights(model, model_config)
        unloaded = {x for x in required(model) if unloaded_rows(x).any()}
        unloaded -= _lacking_in_tower(model, unloaded, model_config)
        for parameter in unloaded:
            vars(parameter)["is_unloaded"] = True
        # A head may yet take these from its target. Other weights are about to be repacked.
        tables = (layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding))
        if unloaded - {layer.weight for layer in tables}:
            check_loaded(model)


def _lacking_in_tower(
    model: nn.Module, unloaded: set[nn.Parameter], config: ModelConfig
) -> set[nn.Parameter]:
    """Many fine-tunes and exports keep only the text model, which then serves alone."""
    tower = {x for layer in tower_modules(model) for x in layer.parameters(recurse=False)}
    tower &= unloaded
    if names := [name for name, x in model.named_parameters() if x in tower]:
        fault = f"{config.model} serves only text, as its vision tower lacks {some_of(names)}."
        logger.warning("%s Start with --language-model-only to save its memory.", fault)
        vars(model)["tower_fault"] = fault
        for parameter in tower:
            vars(parameter)["is_optional"] = True
            parameter.data.zero_()
    return tower


def required(model: nn.Module) -> list[nn.Parameter]:
    return [
        parameter
        for parameter in model.parameters()
        if parameter.numel() and not (parameter.is_meta or getattr(parameter, "is_optional", False))
    ]


def marker_of(dtype: torch.dtype) -> float:
    return torch.frombuffer(bytearray([MARKER_BYTE] * dtype.itemsize), dtype=dtype).item()


def unloaded_rows(parameter: Tensor) -> Tensor:
    """A mask that broadcasts to the parameter."""
    marker = marker_of(parameter.dtype)
    if parameter.dim() < 2:
        return parameter == marker
    return (parameter[..., :COLUMNS] == marker).all(-1, keepdim=True)
