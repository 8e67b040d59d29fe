"""DeepSeek-V3: latent attention, routed experts and an MTP module."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.models import deepseek_mtp, deepseek_v2

from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.mtp import SharedHeadMtp

ROTATION = "rot.weight"  # ModelSlim's, for an MTP module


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

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return super().load_weights(item for item in weights if item[0] != ROTATION)

    @staticmethod
    def _spread_lone_token(
        layer: nn.Module, inputs: tuple[Tensor, ...], states: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        positions = inputs[0]
        if len(positions) > 1:
            return states
        return get_tp_group().all_gather(torch.cat(states), 0).split(1)[: len(states)]


class DeepseekMtp(SharedHeadMtp, deepseek_mtp.DeepSeekMTP):
    """To rotate a checkpoint, ModelSlim folds each final norm's weight into its output layer.

    So the module's output layer is no longer the target's. The states that the module reads lack
    that weight too, which an export of GLM-5 puts back with one more matrix.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        contents, size = (
            getattr(vllm_config.quant_config, "contents", None),
            self.config.hidden_size,
        )
        self.has_own_lm_head = contents is not None and contents.rotated
        self.rot = None
        if contents is not None and ROTATION in contents.tensors:
            self.rot = nn.Linear(size, size, bias=False)

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor, **more: Any
    ) -> Any:
        if self.rot is not None:
            hidden_states = self.rot(hidden_states)
        return super().forward(input_ids, positions, hidden_states, **more)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        found = set()

        def take_rotation() -> Iterable[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name == ROTATION and self.rot is not None:
                    self.rot.weight.data.copy_(tensor)
                    found.add(name)
                yield name, tensor

        loaded = super().load_weights(take_rotation())
        if self.rot is not None and not found:
            raise ValueError("The checkpoint lacks its rot.safetensors. Download it again.")
        return loaded | found


FAMILY = Family(
    targets={"DeepseekV3ForCausalLM": DeepseekV3ForCausalLM},
    heads={"mtp": {"DeepSeekMTPModel": DeepseekMtp}},
)
