"""Qwen3, dense and with experts."""

from vllm.model_executor.models import qwen3, qwen3_moe

from vllm_npu_spec.models.family import Family

FAMILY = Family(
    targets={
        "Qwen3ForCausalLM": qwen3.Qwen3ForCausalLM,
        "Qwen3MoeForCausalLM": qwen3_moe.Qwen3MoeForCausalLM,
    }
)
