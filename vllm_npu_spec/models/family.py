"""What the plugin needs to know of a model family."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from vllm.config import ModelConfig, VllmConfig

from vllm_npu_spec.devices.interface import ModelShape

Classes = Mapping[str, type]  # by architecture
PROJECTIONS = "gate_proj", "up_proj", "down_proj"


class MissingWeights(ValueError):
    """Its text is the names of the parameters."""


@dataclass(frozen=True)
class Family:
    targets: Classes = field(default_factory=dict)
    heads: Mapping[str, Classes] = field(default_factory=dict)  # by speculative method
    # For a target of this family: set its defaults, and raise ValueError for what it cannot do.
    # It may run more than once on a config.
    configure: Callable[[VllmConfig], None] = lambda config: None
    # Correct or extend what the usual config keys say of a target or a head.
    shape: Callable[[ModelConfig, VllmConfig, ModelShape], ModelShape] = lambda _, __, usual: usual
    # Trainers and PEFT name tensors as transformers holds them, which may differ from its files.
    held_names: Mapping[str, str] = field(default_factory=dict)  # substrings, and the files'
    expert_parts: tuple[str, ...] = ()  # gate, up and down, if vLLM takes only single experts
    # The recurrent state of one request on one rank.
    state_bytes: Callable[[VllmConfig], int] = lambda config: 0

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            for held, stored in self.held_names.items():
                name = name.replace(held, stored)
            experts, _, kind = name.rpartition(".")
            if not (self.expert_parts and experts.endswith(".experts") and tensor.dim() == 3):
                yield name, tensor
                continue
            parts = self.expert_parts[2:] if kind == "down_proj" else self.expert_parts[:2]
            for number, matrix in enumerate(tensor):
                for part, values in zip(parts, matrix.chunk(len(parts)), strict=True):
                    yield f"{experts}.{number}.{part}.weight", values
