"""npu-sim: the real torch-npu wheel, with CPU kernels behind its schemas and a model of its graphs.

It checks conformance to the operators' documentation. It is not hardware and says nothing about
speed. Importing this package does not import torch.

| Variable                | Effect                                                         |
|-------------------------|----------------------------------------------------------------|
| NPU_SIM_CHIP            | what `get_device_name` answers (Ascend910B3)                   |
| NPU_SIM_MEMORY_MB       | the device's memory (2048)                                     |
| NPU_SIM_SHARED_BLOCKS=1 | lets attention's requests add up to more blocks than the cache |
| NPU_SIM_STATS_DIR       | each process that loads the wheel keeps `<pid>.json` there     |
| NPU_SIM_FAULT           | `<op name>:<fault>` breaks one kernel; see `faults.py`         |
| NPU_SIM_DRY=1           | the device holds meta tensors; the dry run sets it             |
"""

import os
from pathlib import Path

from vllm_npu_spec.tools.sim.counters import stats
from vllm_npu_spec.tools.sim.install import install

__all__ = ["environment", "stats"]


def environment() -> dict[str, str]:
    """Installs the rig if needed, and returns the variables that start it in a process."""
    install()
    paths = [str(Path(__file__).resolve().with_name("site"))]
    paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths)),
        "VLLM_NPU_SPEC_DEVICE": "npu",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "NPU_SIM": "1",
    }
