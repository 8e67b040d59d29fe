"""`vllm-npu-spec check`. Only its child processes import torch, which a bad install breaks."""
