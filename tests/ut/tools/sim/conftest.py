"""These need npu-sim, so `pytest` runs them in a child, unless it has `--device npu-sim`."""

import os

import pytest

# The wheel changes torch for the whole process, so no other suite may load it by accident.
if os.environ.get("NPU_SIM") != "1":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _device():
    import torch
    import torch_npu  # noqa: F401

    torch.npu.set_device(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tensors are tiny, and a busy host stalls a thread pool
    with torch.inference_mode():
        yield
