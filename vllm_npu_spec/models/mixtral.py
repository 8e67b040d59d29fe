"""Mixtral."""

from vllm.model_executor.models import mixtral

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.inner_states import InnerStates


class MixtralForCausalLM(InnerStates, mixtral.MixtralForCausalLM):
    pass


FAMILY = Family(targets={"MixtralForCausalLM": MixtralForCausalLM})
