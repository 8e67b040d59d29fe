"""List a packed model's weights, and refill them at the addresses that the graphs hold.

New weights are first loaded into a twin of the model on the host. The twin is then packed on the
device, a decoder layer at a time, and copied over the running model.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from copy import copy

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.loading.packing import Packer

DECODER_LAYER = re.compile(r".*?\.\d+(?=\.|$)")  # the first numbered module in a name
Shapes = dict[str, tuple[torch.Size, torch.dtype]]
Part = dict[VllmModule, VllmModule]  # running modules that are packed together, and their twins


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """All that a checkpoint decides, in the device's form."""
    yield from ((name, x) for name, x in model.named_parameters() if x.numel())
    for name, layer in model.named_modules():
        if packed := getattr(layer, "packed", None):
            yield from ((f"{name}.packed.{i}", x) for i, x in enumerate(packed.tensors()))


def shapes_of(model: nn.Module, is_drafter: bool) -> Shapes:
    """Before packing. Whether a drafter shares its target's vocabulary depends on the values."""
    tables = {x.weight for x in model.modules() if isinstance(x, VocabParallelEmbedding)}
    return {
        name: (weight.shape, weight.dtype)
        for name, weight in model.named_parameters()
        if not (is_drafter and weight in tables)
    }


def parts_of(model: VllmModule, twin: VllmModule, without: Collection[nn.Module]) -> list[Part]:
    """`without` has the target's modules, for a drafter that may share some."""
    parts: dict[str | None, Part] = defaultdict(dict)
    for name, layer in model.named_modules():
        if layer not in without and (new := twin.get_submodule(name)) is not layer:
            within = DECODER_LAYER.match(f".{name}")
            is_own = within and not isinstance(layer, VocabParallelEmbedding)
            parts[within[0] if within and is_own else None][layer] = new
    return list(parts.values())


@torch.no_grad()
def refill(parts: Iterable[Part], packer: Packer, to: torch.device) -> bool:
    """False if the device chose another form for a layer, which then moved."""
    in_place = True
    for part in parts:
        with _restored(part.values()):
            for layer in part.values():
                for weight in layer.parameters(recurse=False):
                    weight.data = weight.data.to(to)
            packer.pack(part.values())
            for own, new in part.items():
                in_place &= _refill_layer(own, new)
    return in_place


@contextmanager
def _restored(layers: Collection[VllmModule]) -> Iterator[None]:
    """Undo packing, which frees the device's memory and lets the twin take weights again."""
    attributes = [
        {name: copy(x) if isinstance(x, dict) else x for name, x in vars(layer).items()}
        for layer in layers
    ]
    values = [(x, x.data) for layer in layers for x in layer.parameters(recurse=False)]
    try:
        yield
    finally:
        for layer, before in zip(layers, attributes, strict=True):
            layer.__dict__ = before
        for weight, data in values:
            weight.data = data


def _refill_layer(own: VllmModule, new: VllmModule) -> bool:
    for name, weight in own.named_parameters(recurse=False):
        if weight.numel():
            weight.copy_(getattr(new, name))
    # A model may keep a weight as a buffer, or derive one as it loads.
    for name, value in (*new.named_buffers(recurse=False), *vars(new).items()):
        held = getattr(own, name, None)
        is_weight = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
        if is_weight and isinstance(held, Tensor) and held.shape == value.shape:
            held.copy_(value)
    old, packed = getattr(own, "packed", None), getattr(new, "packed", None)
    if old and packed and old.fits(packed):
        old.refill(packed)
        return True
    if old or packed:
        own.packed = packed
    return not (old or packed)
