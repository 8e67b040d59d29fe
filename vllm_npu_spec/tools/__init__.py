"""The `vllm-npu-spec` command."""
