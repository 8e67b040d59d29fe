"""Notice what a trainer changes on a running model, which a captured graph would not see."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_npu_spec.loading.inbox import DERIVED
from vllm_npu_spec.loading.released import USE_LOAD_WEIGHTS, Released

HELD = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Watch:
    """A look at a large model takes milliseconds, so it is looked at only once it was handed out.

    That happens before the next step, and then whenever an idle engine starts again.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models, self.fault = models, ""
        self._sources: dict[tuple[str, nn.Module, str], Tensor] = {}  # samples, by `_sources_in`
        self._seen: list[object] | None = None
        self._released: list[tuple[str, nn.Module]] = []
        self._is_due = False

    def hand_out(self, has_weights: bool) -> None:
        self._is_due = True
        if has_weights and not self._sources:
            self._sample(_sources_in(self.models))
        if self._seen is None:
            self.accept()
            self._released = [
                (name, layer)
                for model in self.models
                for name, layer in model.named_modules()
                if isinstance(getattr(layer, "weight", None), Released)
            ]

    def accept(self) -> None:
        """The graphs hold the models as they are now."""
        if self._is_due or self._seen is not None:
            self._seen = list(self._look())

    def refilled(self, layers: Collection[nn.Module]) -> None:
        """These layers' copies agree with their sources again."""
        if self._seen is not None:
            self._sample(source for source in _sources_in(self.models) if source[1] in layers)
            self._is_due = True

    def has_changed(self, is_idle: bool, has_weights: bool) -> bool:
        if self._seen is None or not (self._is_due or is_idle):
            return False
        before, self._seen, self._is_due = self._seen, list(self._look()), False
        faults = [
            f"{name}.weight was replaced"
            for name, layer in self._released
            if layer.get_parameter("weight").numel()
        ]
        faults += [
            f"{name}.{leaf} was overwritten"
            for (name, layer, leaf), sample in (self._sources.items() if has_weights else ())
            if not torch.equal(_sample_of(layer, leaf), sample)
        ]
        self.fault = f"{faults[0]}. {USE_LOAD_WEIGHTS}" if faults else ""
        return before != self._seen

    def _sample(self, sources: Iterable[tuple[str, nn.Module, str]]) -> None:
        self._sources |= {source: _sample_of(*source[1:]) for source in sources}

    def _look(self) -> Iterator[object]:
        for layer in (layer for model in self.models for layer in model.modules()):
            attributes = vars(layer)
            yield type(layer), type(layer).forward, getattr(type(layer), "compute_logits", None)
            for name, value in attributes.items():
                if name in HELD:
                    yield from map(_identity, value.values())
                elif not name.startswith("_") and not isinstance(value, dict | list):
                    yield _identity(value)


def _sources_in(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module, str]]:
    """Parameters that can be written, though the graphs read a copy of them."""
    for model in models:
        ties = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
        for name, layer in model.named_modules():
            is_tied = ties and isinstance(layer, VocabParallelEmbedding)
            if is_tied or any(getattr(layer, x, None) is not None for x in ("packed", *DERIVED)):
                for leaf, weight in layer.named_parameters(recurse=False):
                    is_source = weight.numel() and (is_tied or weight.dim() == 1)
                    if is_source and leaf not in ("bias", "dt_bias", *DERIVED):
                        yield name, layer, leaf


def _sample_of(layer: nn.Module, leaf: str) -> Tensor:
    """The bits of a vector, or of the first value in each row of a table."""
    weight = layer.get_parameter(leaf).data
    return weight.view(len(weight), -1)[:, 0].contiguous().cpu().clone().view(torch.uint8)


def _identity(value: object) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr()
    return value if callable(value) or isinstance(value, int | float) else None
