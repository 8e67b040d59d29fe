"""Mistral, whose first version has a sliding window in every layer."""

from vllm.model_executor.models import mistral

from vllm_npu_spec.models.family import Family

FAMILY = Family(targets={"MistralForCausalLM": mistral.MistralForCausalLM})
