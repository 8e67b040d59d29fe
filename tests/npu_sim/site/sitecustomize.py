"""Starts npu-sim in every Python process that has this folder on its path."""

import os

if os.environ.get("NPU_SIM") == "1":
    from tests.npu_sim import loader

    loader.start()
