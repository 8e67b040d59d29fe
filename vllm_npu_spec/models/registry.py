"""All families, and their place in vLLM's registry.

vLLM would serve Llama and Qwen2 through transformers' modules, which bypass the device's fused
kernels. Registering classes, not names, also spares each start a subprocess that inspects them.
"""

from collections import defaultdict
from importlib import import_module

from vllm import ModelRegistry
from vllm.config import ModelConfig

from vllm_npu_spec.models.family import Family

# Each is a module of this package, with a `FAMILY`.
MODULES = (
    "deepseek",
    "deepseek_v32",
    "gemma3",
    "glm4",
    "gpt_oss",
    "granite",
    "hy3",
    "kimi",
    "llama",
    "minimax",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_vl",
    "smolvlm",
    "heads.block",
    "heads.dflash2",
    "heads.eagle",
)
FAMILIES: list[Family] = [import_module(f"{__package__}.{name}").FAMILY for name in MODULES]

TARGETS = [architecture for family in FAMILIES for architecture in family.targets]
HEADS: dict[str, list[str]] = defaultdict(list)  # architectures, by speculative method
_BY_ARCHITECTURE: dict[str, Family] = {}

for _family in FAMILIES:
    for _method, _classes in _family.heads.items():
        HEADS[_method] += _classes
    for _classes in (_family.targets, *_family.heads.values()):
        for _architecture, _class in _classes.items():
            ModelRegistry.register_model(_architecture, _class)
            _BY_ARCHITECTURE[_architecture] = _family


def family_of(model: ModelConfig) -> Family:
    return _BY_ARCHITECTURE.get(model.architecture, Family())
