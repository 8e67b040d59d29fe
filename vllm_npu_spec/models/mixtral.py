"""Mixtral."""

from vllm.model_executor.models import mixtral

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.inner_states import InnerStates


class MixtralForCausalLM(InnerStates, mixtral.MixtralForCausalLM):
    pass


FAMILY = Family(
    held_names={".mlp.": ".block_sparse_moe."},
    expert_parts=("w1", "w3", "w2"),
    targets={"MixtralForCausalLM": MixtralForCausalLM},
)
