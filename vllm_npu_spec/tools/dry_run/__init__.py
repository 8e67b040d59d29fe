"""The dry run: a `vllm serve` line at full size on the Ascend device, on tensors without data.

The device holds meta tensors and the host CPU tensors, so the two can be told apart. It is a count,
never a timing (docs/dry-run.md). Importing this package does not import torch.
"""

# What a process needs beside npu-sim's own variables. A dry run talks to no other host.
VARIABLES = {
    "NPU_SIM_DRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
