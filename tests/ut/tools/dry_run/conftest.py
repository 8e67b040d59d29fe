"""`tests/ut/tools/test_dry_run_command.py` runs these. By hand: `NPU_SIM_DRY=1 pytest FOLDER --device npu-sim`."""

import os

if os.environ.get("NPU_SIM_DRY") != "1":
    collect_ignore_glob = ["test_*.py"]
