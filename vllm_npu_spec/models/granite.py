"""Granite: Llama with scaled embeddings, residuals and logits."""

from vllm.model_executor.models import granite

from vllm_npu_spec.models.family import Family

FAMILY = Family(targets={"GraniteForCausalLM": granite.GraniteForCausalLM})
