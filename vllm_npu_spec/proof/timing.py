"""Time a trial on the card, as a layer of a graph."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import torch

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.proof.compare import DEVICE, new_graph
from vllm_npu_spec.proof.trials.trial import Trial

LAYERS, REPLAYS = 8, 9
BALLAST = 8192  # A matmul of this size outlasts the host's work on a replay.


class Timing(NamedTuple):
    """Seconds, for one layer."""

    device: float
    host: float


def as_layers(trial: Trial, graph_params: RoleParams) -> None:
    call = trial.plan(graph_params)
    for _ in range(LAYERS):
        call()


def runner_of(trial: Trial) -> Callable[[], None]:
    if not trial.captured:
        return partial(as_layers, trial, {})
    graph = new_graph()
    graph.capture(partial(as_layers, trial))
    return graph.replay


def measure(make_trial: Callable[[], Trial]) -> Timing:
    with DEVICE.torch_device:
        trial = make_trial()
    run, ballast = runner_of(trial), DEVICE.zeros((BALLAST, BALLAST), torch.bfloat16)
    on_device, on_host = [], []
    for _ in range(REPLAYS):
        ballast @ ballast  # Behind it, the card never waits for the host.
        stop, started = DEVICE.start_timer(), time.perf_counter()
        run()
        on_host.append(time.perf_counter() - started)
        seconds = stop()
        DEVICE.synchronize()
        on_device.append(seconds())
    return Timing(median(on_device) / LAYERS, median(on_host) / LAYERS)
