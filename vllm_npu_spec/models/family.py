"""What the plugin needs to know of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from vllm.config import ModelConfig, VllmConfig

from vllm_npu_spec.devices.interface import ModelShape

Classes = Mapping[str, type]  # by architecture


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
    # The recurrent state of one request on one rank.
    state_bytes: Callable[[VllmConfig], int] = lambda config: 0
