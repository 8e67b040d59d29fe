"""DFlash and DSpark heads: Qwen3 layers whose context is projected from the target's states."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.metadata import Metadata
from vllm_npu_spec.layers.projection import Projection
from vllm_npu_spec.models.family import Family
from vllm_npu_spec.models.heads.configs import saved_config
from vllm_npu_spec.models.heads.eagle import CompleteHead


class DFlashHead(CompleteHead, DFlashQwen3ForCausalLM):
    model: VllmModule
    logits_processor: VllmModule
    lm_head: VllmModule
    config: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        head = vllm_config.speculative_config.draft_model_config
        DFlashQwen3ForCausalLM.__init__(self, vllm_config=vllm_config, prefix=prefix)
        # On dummy weights, vLLM would swap a draft vocabulary for the target's output layer.
        self.has_own_lm_head = self.draft_id_to_target_id is not None
        vars(self.model.mask_embedding)["is_optional"] = True  # Only some heads have the file.

        saved = saved_config(head)
        for attention in self._attentions():
            window, causal = attention.sliding_window, attention.causal
            # speculators trains a full layer unmasked, which vLLM's reading of it loses.
            if "speculators_model_type" in saved:
                causal = window is not None and not saved.get("sliding_window_non_causal")
            # vLLM would also give a full layer the target's window.
            impl = attention.attn.impl
            impl.pages, impl.causal = impl.pages._replace(window=window), causal

    def _attentions(self) -> list[VllmModule]:
        return [layer.self_attn for layer in self.model.layers]

    def process_weights_after_loading(self) -> None:
        """One matmul gives the context's keys and values in all layers."""
        parts = [(each.qkv_proj, each.q_size) for each in self._attentions()]
        weight = torch.cat([qkv.weight.data[queries:] for qkv, queries in parts])
        biases = [qkv.bias.data[queries:] for qkv, queries in parts if qkv.bias is not None]
        self.context_proj = Projection(weight, torch.cat(biases) if biases else None)

    def store_context(self, states: Tensor, meta: Metadata) -> None:
        """Cache the keys and values of the target's `states` [T, layers read * hidden]."""
        attentions = self._attentions()
        projected = self.context_proj(self.model.hidden_norm(self.model.fc(states)))
        width = attentions[0].head_dim
        by_layer = projected.view(len(states), len(attentions), 2, -1, width).unbind(1)
        no_query = states.new_zeros((len(states), 1, width))  # Rope kernels take both.
        for attention, pair in zip(attentions, by_layer, strict=True):
            _, key = attention.rotary_emb(meta.positions, no_query, attention.k_norm(pair[:, 0]))
            attention.attn.impl.store(key, pair[:, 1], meta)

    @property
    def is_sequential(self) -> bool:
        """Whether each draft's logits depend on the draft before it."""
        return False


class DSparkHead(DFlashHead):
    """Adds a Markov head: a low-rank bias on the logits, by the token before.

    Its output layer is sharded like `lm_head`, so that ranks exchange only their best logits.
    """

    speculator_config_class = DSparkSpeculatorConfig

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if rank := getattr(self.config, "markov_rank", 0):
            self.model.markov_embedding = nn.Embedding(self.config.vocab_size, rank)
            self.model.markov_head = ParallelLMHead(self.config.draft_vocab_size, rank)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The confidence head serves only adaptive verification, which is refused."""
        names = {
            "markov_head.markov_w1.weight": "markov_embedding.weight",
            "markov_head.markov_w2.weight": "markov_head.weight",
        }
        super().load_weights(
            (names.get(name, name), tensor)
            for name, tensor in weights
            if not name.startswith("confidence_head.")
        )

    @property
    def is_sequential(self) -> bool:
        return hasattr(self.model, "markov_head")

    def markov_bias(self, previous: Tensor) -> Tensor:
        """[B, this rank's part of the draft vocabulary], from tokens [B] of the target's."""
        embedded = self.model.markov_embedding(previous)
        bias = self.logits_processor(self.model.markov_head, embedded, skip_gather=True)
        if self.model.markov_head.tp_size == self.lm_head.tp_size:
            return bias
        shard = self.lm_head.shard_indices  # A replicated head shares the target's sharded layer.
        return bias[:, shard.padded_org_vocab_start_index : shard.padded_org_vocab_end_index]


# vLLM would stop at these names before the plugin can say that it does not serve Domino heads.
for _architecture in ("DominoDraftModel", "DFlashDominoDraftModel"):
    ModelRegistry.register_model(_architecture, DFlashHead)

FAMILY = Family(
    heads={"dflash": {"DFlashDraftModel": DFlashHead}, "dspark": {"Qwen3DSparkModel": DSparkHead}}
)
