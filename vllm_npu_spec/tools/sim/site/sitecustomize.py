"""Starts npu-sim in every Python process that has this folder on its path."""

import os

if os.environ.get("NPU_SIM") == "1":
    from vllm_npu_spec.tools.sim import loader

    loader.start()
