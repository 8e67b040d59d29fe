"""Hy3: routed and shared experts, and an MTP module."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models import hy_v3, hy_v3_mtp

from vllm_npu_spec.models.family import PROJECTIONS, Family
from vllm_npu_spec.models.heads.mtp import SharedHeadMtp


def _fill_published_keys(text: Any) -> None:
    """vLLM reads these, and a config that transformers saves has none of them."""
    implied = {
        "route_norm": True,
        "qk_norm": True,
        "expert_hidden_dim": text.moe_intermediate_size,
        "first_k_dense_replace": text.mlp_layer_types.count("dense"),
    }
    text.update({key: value for key, value in implied.items() if not hasattr(text, key)})


class Hy3ForCausalLM(hy_v3.HYV3ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        _fill_published_keys(vllm_config.model_config.hf_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)


class Hy3Mtp(SharedHeadMtp, hy_v3_mtp.HYV3MTP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        _fill_published_keys(vllm_config.speculative_config.draft_model_config.hf_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor, **unused: Any
    ) -> tuple[Tensor, Tensor]:
        """vLLM blanks the first embedding by a mask as an index, which no graph can hold."""
        (module, *_) = self.model.layers.values()
        embeds = self.embed_input_ids(input_ids).masked_fill((positions == 0)[:, None], 0)
        joined = module.eh_proj(torch.cat([module.enorm(embeds), module.hnorm(hidden_states)], -1))
        hidden, _ = module.final_layernorm(*module.mtp_block(positions, joined, None))
        return hidden, hidden


FAMILY = Family(
    held_names={
        ".mlp.gate.": ".mlp.router.gate.",
        ".e_score_correction_bias": ".expert_bias",
        ".shared_experts.": ".shared_mlp.",
    },
    expert_parts=PROJECTIONS,
    targets={"HYV3ForCausalLM": Hy3ForCausalLM},
    heads={"mtp": {"HYV3MTPModel": Hy3Mtp}},
)
