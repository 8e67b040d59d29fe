"""`vllm-npu-spec bench`: one workload, run several ways and by peers."""
