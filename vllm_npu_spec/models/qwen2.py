"""Qwen2 and Qwen2.5."""

from vllm.config import VllmConfig
from vllm.model_executor.models import llama

from vllm_npu_spec.models.family import Family


class Qwen2ForCausalLM(llama.LlamaForCausalLM):
    """Qwen2 is Llama with a bias on the query, key and value projections."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config.model_config.hf_config.qkv_bias = True
        super().__init__(vllm_config=vllm_config, prefix=prefix)


FAMILY = Family(targets={"Qwen2ForCausalLM": Qwen2ForCausalLM})
