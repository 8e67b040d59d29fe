"""`python -m vllm_npu_spec.tools.sim COMMAND...` runs a command under the rig."""

import os
import sys

from vllm_npu_spec.tools.sim import environment
from vllm_npu_spec.tools.sim.install import SetupError

if len(sys.argv) < 2:
    sys.exit("usage: python -m vllm_npu_spec.tools.sim COMMAND [ARGUMENT...]")
try:
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
except SetupError as error:
    sys.exit(str(error))
except OSError as error:
    sys.exit(f"npu-sim cannot run {sys.argv[1]}: {error}")
