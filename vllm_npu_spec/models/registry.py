"""All families, and their place in vLLM's registry.

vLLM would serve Llama and Qwen2 through transformers' modules, which bypass the device's fused
kernels. Registering classes, not names, also spares each start a subprocess that inspects them.
"""

from collections import defaultdict

from vllm import ModelRegistry
from vllm.config import ModelConfig

from vllm_npu_spec.models import deepseek, dense, kimi, minimax
from vllm_npu_spec.models import deepseek_v32 as sparse
from vllm_npu_spec.models import qwen3_5 as qwen_hybrid
from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads import block as block_heads
from vllm_npu_spec.models.heads import eagle as eagle_heads

FAMILIES = (
    dense.FAMILY,
    deepseek.FAMILY,
    sparse.FAMILY,
    qwen_hybrid.FAMILY,
    kimi.FAMILY,
    minimax.FAMILY,
    eagle_heads.FAMILY,
    block_heads.FAMILY,
)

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
