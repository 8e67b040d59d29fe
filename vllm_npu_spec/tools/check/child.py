"""The process that runs probes. Its arguments: a file descriptor for answers, its parent's id."""

import ctypes
import faulthandler
import json
import os
import signal
import sys
import traceback
from importlib import import_module
from typing import Any

from vllm_npu_spec.tools.check.catalogue import NotApplicable
from vllm_npu_spec.tools.check.probes import install

PR_SET_PDEATHSIG = 1
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # One process, so that one signal ends everything.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    install.AUTOLOAD: "0",
}


def answer(group: str, name: str, *arguments: str) -> dict[str, Any]:
    try:
        probe = getattr(import_module(f"vllm_npu_spec.tools.check.probes.{group}"), name)
        return {"status": "pass", "detail": probe(*arguments), "usable": True}
    except NotApplicable as reason:
        return {"status": "n/a", "detail": str(reason), "usable": True}
    except Exception as error:
        traceback.print_exc()
        detail = str(error).strip() or type(error).__name__
        # After anything but a wrong result, the device may be left in a state that fails the rest.
        return {"status": "fail", "detail": detail, "usable": isinstance(error, AssertionError)}


def die_with_parent(parent: int) -> None:
    """A rank that waits in a collective would hold its card for ever once its peer is killed."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # It died before that.
        sys.exit(1)


def main() -> None:
    die_with_parent(int(sys.argv[2]))
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    os.environ.update(ENVIRONMENT)
    with os.fdopen(int(sys.argv[1]), "w") as answers:
        os.set_inheritable(answers.fileno(), False)
        for line in sys.stdin:
            reply = answer(*line.split()) | {"facts": install.facts}
            print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    main()
