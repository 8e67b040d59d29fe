"""MiniMax-M2, whose queries and keys are normalised over all heads at once."""

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.models import minimax_m2

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads.eagle import Eagle3Head


class MiniMaxAttention(nn.Module):
    """Takes over the layers of vLLM's attention, whose norm across ranks is written in Triton."""

    def __init__(self, original: VllmModule) -> None:
        super().__init__()
        for name, layer in original.named_children():
            self.add_module(name, layer)
        self.widths = [original.q_size, original.kv_size, original.kv_size]
        self.ranks = get_tensor_model_parallel_world_size()
        # Ranks may hold copies of a KV head, but all heads equally often, so the mean is unchanged.
        shares = [[1 / (width * self.ranks)] for width in self.widths[:2]]
        self.shares = torch.tensor(shares, dtype=torch.float32)

    def forward(self: VllmModule, positions: Tensor, hidden_states: Tensor) -> Tensor:
        query, key, value = self.qkv_proj(hidden_states)[0].split(self.widths, -1)
        query, key = self.rotary_emb(positions, *self._normalise(query, key))
        return self.o_proj(self.attn(query, key, value))[0]

    def _normalise(self: VllmModule, *parts: Tensor) -> list[Tensor]:
        weights, eps = (self.q_norm.weight, self.k_norm.weight), self.q_norm.variance_epsilon
        if self.ranks == 1:
            norm = get_device().kernels.rms_norm
            return [norm(x, weight, eps) for x, weight in zip(parts, weights, strict=True)]
        lengths = [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in parts]
        squares = tensor_model_parallel_all_reduce(torch.stack(lengths).square())  # [2, T]
        scales = (squares * self.shares + eps).rsqrt()[..., None]
        return [
            (x * scale * weight).to(x.dtype)
            for x, scale, weight in zip(parts, scales, weights, strict=True)
        ]


class MiniMaxM2ForCausalLM(minimax_m2.MiniMaxM2ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # The published configs have these keys. A config that transformers made lacks them.
        config = vllm_config.model_config.hf_config
        implied = dict(scoring_func="sigmoid", use_routing_bias=True, rotary_dim=config.head_dim)
        config.update({key: value for key, value in implied.items() if not hasattr(config, key)})
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers:
            layer.self_attn = MiniMaxAttention(layer.self_attn)


FAMILY = Family(
    held_names={".mlp.": ".block_sparse_moe."},
    expert_parts=("w1", "w3", "w2"),
    targets={"MiniMaxM2ForCausalLM": MiniMaxM2ForCausalLM},
    heads={"eagle3": {"Eagle3MiniMaxM2ForCausalLM": Eagle3Head}},
)
