"""DeepSeek-V3: latent attention, routed experts and an MTP module."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.models import deepseek_mtp, deepseek_v2

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.mtp import SharedHeadMtp


class DeepseekV3ForCausalLM(deepseek_v2.DeepseekV3ForCausalLM):
    """With data, tensor and expert parallelism, an MoE layer returns each rank's share of tokens.

    vLLM knows a share by its length, and so takes the share of a lone token for the whole. On all
    ranks but the first, that share is padding.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers:
            if layer.use_sequence_parallel_moe:
                layer.register_forward_hook(self._spread_lone_token)

    @staticmethod
    def _spread_lone_token(
        layer: nn.Module, inputs: tuple[Tensor, ...], states: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        positions = inputs[0]
        if len(positions) > 1:
            return states
        return get_tp_group().all_gather(torch.cat(states), 0).split(1)[: len(states)]


class DeepseekMtp(SharedHeadMtp, deepseek_mtp.DeepSeekMTP):
    pass


FAMILY = Family(
    targets={"DeepseekV3ForCausalLM": DeepseekV3ForCausalLM},
    heads={"mtp": {"DeepSeekMTPModel": DeepseekMtp}},
)
