"""Under simulation, an estimate stands in for the time of each of start-up's trials."""

import functools
from collections.abc import Callable
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from vllm_npu_spec.devices.ascend.kernels import AscendKernels
from vllm_npu_spec.proof.compare import DEVICE
from vllm_npu_spec.proof.timing import LAYERS, Timing, runner_of
from vllm_npu_spec.proof.trials.trial import Trial
from vllm_npu_spec.tools.dry_run import estimate
from vllm_npu_spec.tools.dry_run.card import Card
from vllm_npu_spec.tools.dry_run.dispatch import DryDevice, Launch
from vllm_npu_spec.tools.dry_run.tape import CountingTape
from vllm_npu_spec.tools.sim import graphs

META, KEYS = torch.device("meta"), 2048
_device = DryDevice(Card(total=1 << 50))  # It remembers the signatures that it has seen.


def measure(make_trial: Callable[[], Trial]) -> Timing:
    launches: list[Launch] = []
    _device.meter.context = KEYS
    tape = functools.partial(CountingTape, _device)
    with _disable_current_modes(), _device, patch.object(graphs, "Tape", tape):
        kernels = AscendKernels(META)
        kernels.ways = DEVICE.kernels.ways
        # A collection would walk all of vLLM, and nothing here is worth freeing.
        with patch.multiple(
            DEVICE, torch_device=META, kernels=kernels, release_graphs=lambda: None
        ):
            with META:
                trial = make_trial()
            run = runner_of(trial)
            with patch.object(_device, "launches", launches):
                run()
    chip, updates = estimate.simulated_chip(), sum(launch.updated for launch in launches)
    on_device = sum(estimate.device_seconds(launch, chip) for launch in launches)
    return Timing(on_device / LAYERS, estimate.host_seconds(launches, updates) / LAYERS)
