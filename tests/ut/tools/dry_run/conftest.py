"""These need the dry device, so `pytest` runs them in a child.

To debug one in pytest's own process, set NPU_SIM_DRY=1 and pass `--device npu-sim`.
"""

import os

if os.environ.get("NPU_SIM_DRY") != "1":
    collect_ignore_glob = ["test_*.py"]
