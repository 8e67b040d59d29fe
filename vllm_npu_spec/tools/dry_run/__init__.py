"""The dry run: a `vllm serve` line at full size on the Ascend device, on tensors without data.

The device holds meta tensors and the host CPU tensors, so the two can be told apart. It counts, and
estimates times from that. Importing this package does not import torch.
"""

# What a process needs beside npu-sim's own variables.
VARIABLES = {
    "NPU_SIM_DRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
