"""Collect a trainer's tensors in a twin of the model on the host, in pieces and in any order."""

from collections.abc import Collection, Iterable
from itertools import starmap

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.loading.quantization.loader import W8A8Loader
from vllm_npu_spec.loading.quantization.methods import refuse_nans
from vllm_npu_spec.loading.refill import Part, parts_of
from vllm_npu_spec.loading.unloaded import marker_of, required, some_of, unloaded_rows
from vllm_npu_spec.loading.unpacking import current_values

DERIVED = ("gain", "decay_rate")  # by a layer itself, from what was loaded


class Inbox:
    """It holds memory only from an update's first tensor until the update is applied."""

    def __init__(self, model: VllmModule, twin: VllmModule, shared: Collection[nn.Module]) -> None:
        """`shared` has the target's modules, if `model` is its drafter."""
        self.twin, self._parts = twin, parts_of(model, twin, shared)
        self._running = {twin.get_submodule(name): x for name, x in model.named_modules()}
        self._borrowed = [new for new, own in self._running.items() if own in shared]
        self._names = {x: name for name, x in twin.named_parameters()}
        derived = {x for x, name in self._names.items() if name.rpartition(".")[2] in DERIVED}
        self._shapes = {x: x.shape for x in required(twin) if x not in derived}
        reader = getattr(get_bound_model_loader(twin), "reader", None)
        self._adapt = reader.adapt if isinstance(reader, W8A8Loader) else iter
        self.close()

    def close(self) -> None:
        self.is_open = False
        for weight in self._shapes:
            weight.data = weight.new_empty(0)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> object:
        if not self.is_open:
            for weight, shape in self._shapes.items():
                weight.data = weight.new_full(shape, marker_of(weight.dtype))
            self.is_open = True
        latest = ""

        def noting(name: str, tensor: Tensor) -> tuple[str, Tensor]:
            nonlocal latest
            if name.startswith("base_model."):
                raise ValueError(f"{name} is PEFT's name. Send the model of merge_and_unload().")
            latest = f"{name}, of shape {list(tensor.shape)}"
            return name, tensor

        try:
            with torch.no_grad():
                return self.twin.load_weights(self._adapt(starmap(noting, weights)))
        except AssertionError as error:  # Most of vLLM's checks of a shape have no message.
            raise ValueError(f"The model cannot take {latest}. {error}".strip()) from error

    def missing(self) -> list[str]:
        own = (x for part in self._parts for x in self._weights_of(part.values()))
        return [self._names[x] for x in own if unloaded_rows(x).any()]

    @torch.no_grad()
    def complete(self, lost: Collection[tuple[nn.Module, str]], needs_all: bool) -> list[Part]:
        """The parts to refill. What was not sent is taken from the running model, if it has it."""
        parts, lacking = [], []
        for part in self._parts:
            is_sent = not all(unloaded_rows(x).all() for x in self._weights_of(part.values()))
            parts += [part] * is_sent
            for own, new in part.items():
                for name, weight in new.named_parameters(recurse=False):
                    if weight not in self._shapes or not (gaps := unloaded_rows(weight)).any():
                        continue
                    must_come = (own, name) in lost or (needs_all and weight.dim() > 1)
                    old = current_values(part, own, name) if is_sent and not must_come else None
                    if must_come or (is_sent and old is None):
                        lacking.append(self._names[weight])
                    elif old is not None:
                        weight.copy_(torch.where(gaps, old, weight))
        if lacking:
            raise ValueError(
                f"The update lacks {some_of(lacking)}. After a sleep at level 2 or a failed "
                "update, send every weight. Send a quantized decoder layer whole or not at all."
            )
        for layer in (layer for part in parts for layer in part.values()):
            if hasattr(layer, "prefix") or hasattr(layer, "layer_name"):
                refuse_nans(layer)
        finalize_model_weights(self.twin, torch.device("cpu"))
        return parts

    def check_borrowed(self) -> None:
        """A drafter's update must not change the target, nor be dropped in silence."""
        for new in self._borrowed:
            if isinstance(new, VocabParallelEmbedding) and not unloaded_rows(new.weight).any():
                own, rows = self._running[new], new.shard_indices.num_org_elements
                old = current_values([own], own, "weight")
                if old is None or not torch.equal(old[:rows], new.weight[:rows]):
                    raise ValueError(
                        f"The drafter shares {self._names[new.weight]} with its target, and the "
                        "update has other values for it. Update the target first, or leave it out."
                    )

    def _weights_of(self, layers: Iterable[VllmModule]) -> list[Tensor]:
        return [x for layer in layers for x in layer.parameters(False) if x in self._shapes]
