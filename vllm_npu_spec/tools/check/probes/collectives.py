"""Collectives inside a graph. This process is rank 0, and a child of it is rank 1 on card 1."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import (
    destroy_distributed_environment,
    init_distributed_environment,
    init_model_parallel_group,
)
from vllm.utils.network_utils import get_open_port

from vllm_npu_spec.devices.accelerator import Accelerator
from vllm_npu_spec.proof.compare import (
    DEVICE,
    DTYPE,
    error_of,
    new_graph,
    on_device,
    on_host,
    remark,
)
from vllm_npu_spec.proof.errors import NotApplicable
from vllm_npu_spec.tools.check.probing import SLOW_SECONDS, Prober

RANKS, TOKENS, HIDDEN, REPLAYS = 2, 12, 1024, 8
NAMES = "all-reduce", "all-gather", "reduce-scatter"


def graph_collectives() -> str:
    if not isinstance(DEVICE, Accelerator) or DEVICE.api.device_count() < RANKS:
        raise NotApplicable("needs two cards")
    with closing(Prober()) as peer:
        # A peer that fails here would otherwise leave this rank waiting for it.
        for step in ("install", "stack"), ("install", "platform"), ("collectives", "open_card"):
            peer.send(step)
            _expect_pass(peer)
        address = f"tcp://127.0.0.1:{get_open_port()}"
        peer.send(("collectives", "second_rank", address))
        detail = _run_rank(0, address)
        _expect_pass(peer)
    return detail


def open_card() -> str:
    DEVICE.open(1)
    return ""


def second_rank(address: str) -> str:
    return _run_rank(1, address)


def _expect_pass(peer: Prober) -> None:
    answer = peer.answer(SLOW_SECONDS)
    if answer["status"] != "pass":
        print(peer.log())
        raise RuntimeError(f"On the second card: {answer['detail']}")


@contextmanager
def _group(rank: int, address: str) -> Iterator[Any]:
    """A group as a worker's layers have, which runs on the plugin's communicator."""
    backend = DEVICE.binding.dist_backend
    init_distributed_environment(RANKS, rank, address, rank, backend)
    group = init_model_parallel_group([list(range(RANKS))], rank, backend, group_name="tp")
    yield group
    # Not after an error: that ends the process, and the other rank may never join in this.
    DEVICE.release_graphs()
    group.destroy()
    destroy_distributed_environment()


def _run_rank(rank: int, address: str) -> str:
    # Both ranks draw all inputs. Sums of small integers are exact in any precision and order.
    shape, generator = (REPLAYS + 1, RANKS, TOKENS, HIDDEN), torch.Generator().manual_seed(0)
    inputs = torch.randint(-60, 61, shape, generator=generator).to(DTYPE)
    with _group(rank, address) as group:
        results = _replay(group, on_device(inputs[:, rank]))
    errors = []
    for replay, (parts, result) in enumerate(zip(inputs[1:], results, strict=True)):
        total = parts.sum(0)
        expected = total, parts.flatten(0, 1), total.chunk(RANKS)[rank]
        for name, got, want in zip(NAMES, result, expected, strict=True):
            errors.append(error_of([got], [want], f"in the {name} of replay {replay}", limit=0))
    return remark(*errors)


def _replay(group: Any, inputs: Tensor) -> list[list[Tensor]]:
    """Capture on the first input, then queue a replay for each of the others without waiting."""

    def work(x: Tensor, _: object) -> tuple[Tensor, ...]:
        return group.all_reduce(x.clone()), group.all_gather(x, 0), group.reduce_scatter(x, 0)

    static, graph, results = inputs[0].clone(), new_graph(), []
    outputs = graph.capture(partial(work, static))
    for fresh in inputs[1:]:
        static.copy_(fresh)
        graph.replay()
        results.append([output.clone() for output in outputs])
    return [on_host(result) for result in results]
