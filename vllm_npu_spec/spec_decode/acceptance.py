"""Acceptance: drafts stand while they equal what the target itself sampled.

The output is the target's own by construction. D counts decodes.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.config import SpeculativeConfig

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops import noise


def count_accepted(agrees: Tensor, limit: Tensor) -> Tensor:
    """[D] int64: the length of the leading run of `agrees` [D, k], at most `limit` [D]."""
    misses = (~agrees).float().cumsum(1)  # Ascend is slow at integer scans.
    return torch.minimum((misses == 0).sum(1), limit)


class SyntheticAcceptance:
    """vLLM's `synthetic` method, for benchmarks: accept at set rates, whatever the drafts are."""

    def __init__(self, device: Device, spec: SpeculativeConfig) -> None:
        self._rates = device.upload(np.array(spec.synthetic_acceptance_rates, np.float32))

    def agrees(self, keys: Tensor, k: int) -> Tensor:
        """[D, k] from one key for each request. A rate is the share that gets that far."""
        return noise.uniform(keys, -1) < self._rates[:k]  # No draw uses this index.
