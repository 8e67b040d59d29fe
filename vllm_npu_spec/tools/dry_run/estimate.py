"""Estimates of time, from counts and a few published constants. docs/dry-run.md has the sources."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from vllm_npu_spec.tools.dry_run.dispatch import TRANSFER, Launch
from vllm_npu_spec.tools.sim import faults

LAUNCH, ATTENTION, COLLECTIVE = 4e-6, 40e-6, 20e-6  # seconds, beside the work itself
BANDWIDTH = 1.18e12  # bytes a second
EFFICIENCY = 0.7  # of the peaks of arithmetic and of a link
LINK, CARDS_A_HOST = 196e9, 8
# On the host: a step's Python with the launch of its replay; a task's update; a task's release,
# which is a guess; and an eager launch.
STEP, UPDATE, RELEASE, EAGER = 1.6e-3, 184e-6, 10e-6, 25e-6
PLANTED_SLOWDOWN = 100


class Chip(NamedTuple):
    flops: float  # in bfloat16
    between_hosts: float  # bytes a second


CHIPS = {"A2": Chip(295e12, 25e9), "A3": Chip(354e12, LINK)}


def simulated_chip() -> Chip:
    return CHIPS["A3" if "_93" in os.environ.get("NPU_SIM_CHIP", "") else "A2"]


def device_seconds(launch: Launch, chip: Chip) -> float:
    """On a second stream, a launch's fixed time is hidden, but it shares memory and arithmetic."""
    name, traffic = launch.operation.name, launch.operation.traffic
    if launch.operation.kind == TRANSFER:
        return 0.0
    if traffic.ranks:
        local = sum(rank < CARDS_A_HOST for rank in traffic.ranks)
        across = traffic.sent / local / chip.between_hosts if local < len(traffic.ranks) else 0
        seconds = COLLECTIVE + max(traffic.sent / LINK, across) / EFFICIENCY
    else:
        fixed = 0 if launch.beside else ATTENTION if traffic.attends else LAUNCH
        seconds = fixed + max(traffic.moved / BANDWIDTH, traffic.flops / chip.flops / EFFICIENCY)
    return seconds * (PLANTED_SLOWDOWN if faults.planted(name) == "slow" else 1)


def host_seconds(launches: Iterable[Launch], updates: float) -> float:
    """Without `STEP`."""
    return updates * UPDATE + sum(
        RELEASE if launch.is_task else 0 if launch.replayed else EAGER for launch in launches
    )
