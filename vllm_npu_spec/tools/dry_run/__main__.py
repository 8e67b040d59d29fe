"""`python -m vllm_npu_spec.tools.dry_run [OPTION...] vllm serve MODEL [FLAG...]`."""

import os
import sys

from vllm_npu_spec.tools.dry_run import environment
from vllm_npu_spec.tools.dry_run.options import parse
from vllm_npu_spec.tools.sim.install import SetupError

options = parse(sys.argv[1:])
if os.environ.get("NPU_SIM_DRY") != "1":  # The rig has to start with the interpreter.
    try:
        variables = {"VLLM_LOGGING_LEVEL": "WARNING", **os.environ, **environment()}
    except SetupError as error:
        sys.exit(str(error))
    os.execve(sys.executable, [sys.executable, "-m", __package__, *sys.argv[1:]], variables)

from vllm_npu_spec.tools.dry_run.command import main  # noqa: E402

sys.exit(main(options))
