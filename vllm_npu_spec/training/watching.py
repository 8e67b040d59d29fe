"""Notice what a trainer changes on a running model, which a captured graph would not see."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from vllm_npu_spec.loading.released import USE_LOAD_WEIGHTS, Released

HELD = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Watch:
    """A look at a large model takes milliseconds, so it is looked at only once it was handed out.

    That happens before the next step, and then whenever an idle engine starts again.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models, self.fault = models, ""
        self._seen: list[object] | None = None
        self._released: list[tuple[str, nn.Module]] = []
        self._is_due = False

    def hand_out(self) -> None:
        self._is_due = True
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

    def has_changed(self, is_idle: bool) -> bool:
        if self._seen is None or not (self._is_due or is_idle):
            return False
        before, self._seen, self._is_due = self._seen, list(self._look()), False
        replaced = (name for name, layer in self._released if layer.get_parameter("weight").numel())
        self.fault = next(
            (f"{name}.weight was replaced. {USE_LOAD_WEIGHTS}" for name in replaced), ""
        )
        return before != self._seen

    def _look(self) -> Iterator[object]:
        for layer in (layer for model in self.models for layer in model.modules()):
            attributes = vars(layer)
            yield type(layer), type(layer).forward, getattr(type(layer), "compute_logits", None)
            for name, value in attributes.items():
                if name in HELD:
                    yield from map(_identity, value.values())
                elif not name.startswith("_") and not isinstance(value, dict | list):
                    yield _identity(value)


def _identity(value: object) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr()
    return value if callable(value) or isinstance(value, int | float) else None
