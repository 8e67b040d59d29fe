"""GLM-4, and GLM-4.5 with its experts and its MTP module."""

from vllm.model_executor.models import glm4, glm4_moe, glm4_moe_mtp
from vllm.model_executor.models.interfaces import SupportsEagle3

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads.mtp import SharedHeadMtp


class Glm4ForCausalLM(glm4.Glm4ForCausalLM, SupportsEagle3):
    """Its decoder is Llama's, which can return inner states."""


class Glm4MoeMtp(SharedHeadMtp, glm4_moe_mtp.Glm4MoeMTP):
    pass


FAMILY = Family(
    targets={"Glm4ForCausalLM": Glm4ForCausalLM, "Glm4MoeForCausalLM": glm4_moe.Glm4MoeForCausalLM},
    heads={"mtp": {"Glm4MoeMTPModel": Glm4MoeMtp}},
)
