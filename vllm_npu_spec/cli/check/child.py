"""The process that runs probes. Its argument is the file descriptor for its answers."""

import faulthandler
import json
import os
import signal
import sys
import traceback
from importlib import import_module
from typing import Any

from vllm_npu_spec.cli.check.probes import install

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # One process, so that one signal ends everything.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    install.AUTOLOAD: "0",
}


def answer(group: str, name: str) -> dict[str, Any]:
    try:
        probe = getattr(import_module(f"vllm_npu_spec.cli.check.probes.{group}"), name)
        return {"status": "pass", "detail": probe(), "usable": True}
    except Exception as error:
        traceback.print_exc()
        detail = str(error).strip() or type(error).__name__
        # After anything but a wrong result, the device may be left in a state that fails the rest.
        return {"status": "fail", "detail": detail, "usable": isinstance(error, AssertionError)}


def main() -> None:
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
