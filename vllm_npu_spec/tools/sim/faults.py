"""The faults that NPU_SIM_FAULT plants: `<op>:<fault>`, or `<op>:<fault>@<card>` for one card."""

import os
import signal
import threading
from collections.abc import Callable

from torch import Tensor

from vllm_npu_spec.tools.sim.errors import SimError
from vllm_npu_spec.tools.sim.state import STATE

# `slow` shows only in estimates. With `short_mask`, a mask for each request hides nothing past 512.
FAULTS = "wrong", "hang", "crash", "missing", "slow", "short_mask"
OPERATORS: set[str] = set()


def planted(name: str) -> str | None:
    for setting in filter(None, os.environ.get("NPU_SIM_FAULT", "").split(",")):
        target, _, rest = setting.partition(":")
        fault, _, card = rest.partition("@")
        if target not in OPERATORS or fault not in FAULTS:
            raise SimError(
                f"NPU_SIM_FAULT={setting} is not <op>:{'|'.join(FAULTS)}. Ops: {sorted(OPERATORS)}"
            )
        if target == name and card in ("", str(STATE.device)):
            return fault
    return None


def strike(name: str, first_output: Callable[[], Tensor]) -> None:
    fault = planted(name)
    if fault == "hang":
        threading.Event().wait()
    elif fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "missing":
        raise RuntimeError(f"The operator behind {name} is not in libopapi.so")
    elif fault == "wrong":
        output = first_output()
        output.copy_(output.roll(1, -1) * 2 + 1 if output.is_floating_point() else ~output)
