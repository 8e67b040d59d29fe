"""DeepSeek-V3: latent attention, routed experts and an MTP module."""

from vllm.model_executor.models import deepseek_mtp, deepseek_v2

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads.mtp import SharedHeadMtp


class DeepseekMtp(SharedHeadMtp, deepseek_mtp.DeepSeekMTP):
    pass


FAMILY = Family(
    targets={"DeepseekV3ForCausalLM": deepseek_v2.DeepseekV3ForCausalLM},
    heads={"mtp": {"DeepSeekMTPModel": DeepseekMtp}},
)
