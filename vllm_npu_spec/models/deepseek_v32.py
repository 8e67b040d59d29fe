"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer that selects the keys of each query."""

from dataclasses import replace
from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.deepseek_v2 import (
    DeepseekV2MLAAttention,
    DeepseekV2MoE,
    DeepseekV3ForCausalLM,
)

from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices.interface import IndexerShape, ModelShape
from vllm_npu_spec.layers.attention.sparse import SparseLatentAttention
from vllm_npu_spec.models.deepseek import DeepseekMtp
from vllm_npu_spec.models.family import PROJECTIONS, Family

# transformers has these in its code, so a config that it saves need not name them. vLLM reads them.
DEFAULTS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
GLM_DEFAULTS = DEFAULTS | {"indexer_rope_interleave": True, "moe_router_dtype": "float32"}


def _fill_defaults(text: Any, target: ModelConfig) -> None:
    is_glm = target.hf_text_config.model_type == "glm_moe_dsa"
    for key, value in (GLM_DEFAULTS if is_glm else DEFAULTS).items():
        if getattr(text, key, None) is None:
            setattr(text, key, value)


def _index_pattern(text: Any) -> str:
    """For each layer, F if it runs an indexer, or S if it shares the selection before it.

    Checkpoints say so in `indexer_types`, and `--hf-overrides` in a pattern or a frequency.
    """
    depth = text.num_hidden_layers
    pattern, types = (getattr(text, key, None) for key in ("index_topk_pattern", "indexer_types"))
    if pattern is None:
        every = max(1, getattr(text, "index_topk_freq", 1))
        offset = getattr(text, "index_skip_topk_offset", 2)
        pattern = ["S" if max(i + 1 - offset, 0) % every else "F" for i in range(depth)]
    marks = [*enumerate(pattern), *enumerate(types or ())]
    shared = {layer for layer, mark in marks if mark in ("S", "shared")}
    return "".join("S" if layer in shared else "F" for layer in range(depth))


def _make_sparse(model: nn.Module, config: VllmConfig, selects_once: bool = False) -> None:
    int8 = Decisions.of(config).int8_cache
    for module in list(model.modules()):
        if isinstance(module, DeepseekV2MLAAttention):
            unused = module.mla_attn.parts.topk_indices_buffer  # Each pass has its own selection.
            unused.data = unused.new_empty(0)
            module.mla_attn = SparseLatentAttention(module.mla_attn, selects_once, int8)
        elif isinstance(module, DeepseekV2MoE) and module.router_dtype:
            # Off CUDA, vLLM would round the router's logits to 16 bits and then widen them.
            module.gate.weight.data = module.gate.weight.data.to(module.router_dtype)


class SparseForCausalLM(DeepseekV3ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        text = vllm_config.model_config.hf_text_config
        _fill_defaults(text, vllm_config.model_config)
        text.index_topk_pattern = _index_pattern(text)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        _make_sparse(self, vllm_config)


class SparseMtp(DeepseekMtp):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        spec = vllm_config.speculative_config
        text = spec.draft_model_config.hf_text_config
        _fill_defaults(text, spec.target_model_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        _make_sparse(self, vllm_config, bool(getattr(text, "index_share_for_mtp_iteration", False)))


def configure(config: VllmConfig) -> None:
    """vLLM sets this for GLM-5. It only matters under context parallelism, which is refused."""
    config.parallel_config.dcp_q_replicate = False


def shape(model: ModelConfig, config: VllmConfig, usual: ModelShape) -> ModelShape:
    text = model.hf_text_config
    if usual.context_shards > 1:  # Paged sparse attention gives no log-sum-exp to merge ranks by.
        raise ValueError(
            f"{model.model} has sparse attention, which decode context parallelism cannot serve. "
            "Drop --decode-context-parallel-size."
        )
    if _index_pattern(text).startswith("S"):
        raise ValueError(
            f"The first layer of {model.model} is set to reuse a selection, but no layer comes "
            "before it. Correct indexer_types, index_topk_pattern or index_skip_topk_offset."
        )
    indexer = IndexerShape(text.index_n_heads, text.index_head_dim, text.index_topk)
    return replace(usual, indexer=indexer)


FAMILY = Family(
    expert_parts=PROJECTIONS,
    targets=dict.fromkeys(("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"), SparseForCausalLM),
    heads={"mtp": {"DeepseekV32MTPModel": SparseMtp}},
    configure=configure,
    shape=shape,
)
