"""What a capture records, and what it refuses."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_npu

from vllm_npu_spec.tools.sim import stats
from vllm_npu_spec.tools.sim.errors import CaptureError


def capture(function, *args):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = function(*args)
    return graph, result


def _in_place(x, i):
    y = torch.zeros(4, 8)
    y[1] = 2.0
    y[i[:1], 3] = 1
    y[2:, ::2] += x[:2, :4]
    return y.t_().unsqueeze_(0).clamp_(min=-0.5)


LEGAL = {
    "linear": lambda x, i: F.linear(F.silu(x), x, x[:, 0]).reshape(2, 2, 4).transpose(0, 2) @ x[:2],
    "hash": lambda x, i: ((i * 2654435761 & 0xFFFFFFFF) ^ (i // 2) | (i << 3)) % 7 + i // 2,
    "sample": lambda x, i: (1 - x.softmax(-1).sort(descending=True)[0].cumsum(-1)).argmax(-1),
    "accept": lambda x, i: (x > 0).int().cumprod(1).sum(1).clamp(max=3).to(torch.int32),
    "where": lambda x, i: torch.where(x > 0, x, -torch.inf).masked_fill(~(x < 1), 0).topk(2)[0],
    "gather": lambda x, i: x[i].gather(1, i[:, None]) + F.embedding(i, x) + x.index_select(0, i),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 1.0).scatter_add(1, i[:, None], x),
    "shapes": lambda x, i: torch.cat([F.pad(x, (1, 1)), torch.stack([i, i], 1)], 1).repeat(2, 1),
    "repeat": lambda x, i: F.one_hot(i.repeat_interleave(2), 4) + torch.arange(4),
    "bits": lambda x, i: (x + 1).view(torch.int32)[1:].bitwise_and(255).float().log1p(),
    "out": lambda x, i: torch.add(x, 1, out=torch.empty(0)) * 2,
    "in place": _in_place,
    "kernels": lambda x, i: torch_npu.npu_swiglu(torch_npu.npu_add_rms_norm(x, x, x[0])[0]),
}


@pytest.mark.parametrize("name", LEGAL)
def test_a_replay_equals_eager_on_new_inputs(name):
    x, i = torch.randn(4, 8), torch.tensor([2, 0, 3, 1])
    checked = stats()["aten_ops_checked"]
    graph, result = capture(LEGAL[name], x, i)
    assert stats()["aten_ops_checked"] > checked
    for _ in range(2):
        x.normal_()
        i.copy_(i.roll(1))
        graph.replay()
        assert torch.equal(result, LEGAL[name](x, i))


ILLEGAL = [
    ("host read", lambda x: x[0].item()),
    ("host read", lambda x: x.tolist()),
    ("host read", lambda x: x.numpy()),
    ("host read", lambda x: x.cpu()),
    ("host read", lambda x: bool(x[0])),
    ("host read", lambda x: x[: x.argmax()]),
    ("host read", lambda x: x.nonzero()),
    ("host read", lambda x: torch.where(x > 0)),
    ("host read", lambda x: x[x > 0]),
    ("host read", lambda x: x.__setitem__(x > 0, x[:1])),
    ("host read", lambda x: x.unique()),
    ("host read", lambda x: x.repeat_interleave(x.long().abs())),
    ("host read", lambda x: F.one_hot(x.long().abs())),
    ("host data", lambda x: torch.tensor(1.0)),
    ("host data", lambda x: torch.as_tensor([1, 2])),
    ("host data", lambda x: torch.from_numpy(np.ones(2, np.float32))),
    ("host data", lambda x: x[[0, 1]]),
    ("float64", lambda x: x.double()),
    ("float64", lambda x: x.sum(dtype=torch.float64)),
    ("fall back", lambda x: torch.fmax(x, x)),
    ("fall back", lambda x: x.logcumsumexp(0)),
    ("fall back", lambda x: x.mode()),
    ("leaves the AI Cores", lambda x: x.long() >> 1),
    ("leaves the AI Cores", lambda x: x.view(2, 2)[x.long()[:, None] * 0, x.long() * 0]),
    ("leaves the AI Cores", lambda x: F.pad(x.long(), (0, 1))),
    ("synchronises", lambda x: torch.npu.synchronize()),
]


@pytest.mark.parametrize(("message", "function"), ILLEGAL)
def test_a_capture_refuses(message, function):
    x = torch.randn(4)
    with pytest.raises(CaptureError, match=message):
        capture(function, x)
    assert len(x.tolist()) == 4


def test_a_capture_computes_nothing():
    count, cache = torch.zeros(2), torch.zeros(1, 16, 1, 2)
    slots = torch.tensor([3])

    def step():
        new = count.add_(1).view(1, 1, 2)
        torch_npu.npu_scatter_pa_kv_cache(new, new, cache, cache, slots, cache_mode="Norm")
        return count * 2

    graph, doubled = capture(step)
    assert not count.any() and not cache.any() and doubled.isnan().all()
    graph.replay()
    graph.replay()
    assert (count.tolist(), doubled.tolist(), cache[0, 3].tolist()) == ([2, 2], [4, 4], [[2, 2]])


def test_addresses_and_host_values_are_frozen():
    state = {"x": torch.ones(2), "scale": 2}
    graph, result = capture(lambda: state["x"] * state["scale"])
    state["x"].data = torch.zeros(2)
    state["scale"] = 5
    graph.replay()
    assert result.tolist() == [2, 2]


def test_the_inside_of_a_vllm_operator_is_recorded_and_checked():
    runs = []

    def double(x, read):
        runs.append(x.tolist() if read else None)
        return x * 2

    with torch.library._scoped_library("vllm", "FRAGMENT") as library:
        library.define("npu_sim_double(Tensor x, bool read) -> Tensor")
        library.impl("npu_sim_double", double, "CPU")
        x = torch.ones(2)
        graph, result = capture(torch.ops.vllm.npu_sim_double, x, False)
        x.fill_(4)
        graph.replay()
        assert (result.tolist(), len(runs)) == ([8, 8], 1)
        with pytest.raises(CaptureError, match="host read"):
            capture(torch.ops.vllm.npu_sim_double, x, True)


def test_collectives_are_replayed(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)

    def step(x):
        total, gathered = x + 1, torch.empty(2)
        dist.all_reduce(total)
        dist.all_gather_single(gathered, total)
        return gathered * 2

    try:
        x = torch.ones(2)
        dist.barrier()
        graph, result = capture(step, x)
        x.fill_(4)
        graph.replay()
        assert result.tolist() == [10, 10]
    finally:
        dist.destroy_process_group()


def test_a_capture_needs_a_fresh_graph_a_side_stream_and_a_plain_task_queue(monkeypatch):
    used, _ = capture(torch.zeros, 1)
    with pytest.raises(CaptureError, match="used before"), torch.npu.graph(used):
        pass
    with pytest.raises(CaptureError, match="default stream"):
        torch.npu.NPUGraph().capture_begin()
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(CaptureError, match="TASK_QUEUE_ENABLE"):
        capture(torch.zeros, 1)
