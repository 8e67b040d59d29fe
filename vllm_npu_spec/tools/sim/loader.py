"""Import hooks: load the wheel on demand, and point the Ascend device at CPU or meta tensors."""

import contextlib
import ctypes
import dataclasses
import os
import sys
import warnings
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

from vllm_npu_spec.tools.sim.install import install

_BINDING = "vllm_npu_spec.devices.ascend.binding"


class _WheelLoader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        import torch  # noqa: F401  (one stand-in links to its libc10)

        for library in sorted(install()[1].glob("*.so")):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        # The wheel prints that CANN's variables are unset, which is no part of a command's output.
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            warnings.filterwarnings("ignore", "invalid escape sequence")
            super().exec_module(module)

        from vllm_npu_spec.tools.sim import (
            counters,
            device,
            kernels,  # noqa: F401  (kernels register)
        )

        device.patch_torch()
        counters.start()


class _BindingLoader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        import torch

        dry = os.environ.get("NPU_SIM_DRY") == "1"
        faults = "planted", os.environ.get("NPU_SIM_FAULT", "")
        module.BINDING = dataclasses.replace(
            module.BINDING,
            device_type="meta" if dry else "cpu",
            dispatch_key="CPU",
            dist_backend="fake" if dry else "gloo",
            check_torch_build=lambda: None,
            more_dtypes=(torch.float32,),
            facts=(("hardware", "none: the NPU is simulated on the CPU"), *filter(all, [faults])),
            group_name=lambda group: group.group_name,
            stopwatch="vllm_npu_spec.tools.dry_run.stopwatch:measure",
            holds_values=not dry,
        )


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in ("torch_npu", "torchnpugen"):
            path = [str(install()[0])]
        elif name != _BINDING:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and (loader := {"torch_npu": _WheelLoader, _BINDING: _BindingLoader}.get(name)):
            spec.loader = loader(name, str(spec.origin))
        return spec

    def find_distributions(self, context: Any) -> Any:
        """Answers by name only, so that no scan for entry points finds the wheel's."""
        if (context.name or "").lower().replace("_", "-") != "torch-npu":
            return []
        from importlib.metadata import PathDistribution

        return map(PathDistribution, install()[0].glob("torch_npu-*.dist-info"))


def start() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
