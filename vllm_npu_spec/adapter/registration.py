"""Put the plugin's layers, models and quantization into vLLM's registries."""


def register_with_vllm() -> None:
    """Must precede the building of any model, in every process. Each module registers itself."""
    from vllm_npu_spec.layers import activation, moe, norm, rope  # noqa: F401
    from vllm_npu_spec.layers.attention import encoder, mla  # noqa: F401
    from vllm_npu_spec.loading.quantization import loader  # noqa: F401
    from vllm_npu_spec.models import registry  # noqa: F401
