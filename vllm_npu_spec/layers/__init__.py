"""vLLM's layers and models, as this platform runs them."""


def register() -> None:
    """Must precede the building of any model, in every process."""
    from vllm_npu_spec.attention import mla  # noqa: F401
    from vllm_npu_spec.layers import elementwise, experts, models  # noqa: F401
    from vllm_npu_spec.quantization import loader  # noqa: F401
