"""The CPU device records and replays as strictly as a card does."""

import pytest
import torch

from vllm_npu_spec.devices.cpu.graph import CpuGraph
from vllm_npu_spec.devices.cpu.strict import CaptureError


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def captured(work):
    graph = CpuGraph({}, pool={})
    return graph, graph.capture(lambda params: work())


def test_a_replay_reads_the_buffers_again_without_running_python():
    x, calls = torch.zeros(4), []
    graph, out = captured(lambda: calls.append(1) or (x[1:] + 1).cumsum(0))
    x.copy_(torch.tensor([9.0, 1, 2, 3]))
    graph.replay()
    assert out.tolist() == [2, 5, 9] and len(calls) == 1


def test_addresses_and_host_values_are_frozen():
    state = {"x": torch.ones(2), "scale": 2}
    graph, out = captured(lambda: state["x"] * state["scale"])
    state.update(x=torch.full((2,), 5.0), scale=7)
    graph.replay()
    assert out.tolist() == [2, 2]


def test_writes_in_place_are_repeated():
    total = torch.zeros(3)
    graph, _ = captured(lambda: total[1:].add_(torch.ones_like(total).mul_(2)[1:]))
    total.zero_()
    graph.replay()
    graph.replay()
    assert total.tolist() == [0, 4, 4]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: int(x.sum()),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x),
        lambda x: x + torch.tensor([1, 2, 3]),
    ],
)
def test_the_host_may_not_take_part(read):
    x = torch.arange(3)
    with pytest.raises(CaptureError, match="during graph capture"):
        captured(lambda: read(x))
