"""The plugin's logger."""

from vllm.logger import init_logger

# vLLM's handlers and `VLLM_LOGGING_LEVEL` cover only the names under "vllm".
logger = init_logger("vllm.npu_spec")
