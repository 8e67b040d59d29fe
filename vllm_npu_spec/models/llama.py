"""Llama, and the many models that are published under its architecture."""

from vllm.model_executor.models import llama

from vllm_npu_spec.models.family import Family

FAMILY = Family(targets={"LlamaForCausalLM": llama.LlamaForCausalLM})
