"""What the dry device counts for single operators, against sums worked out here."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from vllm_npu_spec.tools.dry_run.engine import dry_device
from vllm_npu_spec.tools.sim.errors import CaptureError, HostTensorError, LimitError

MIB = 1 << 20


@pytest.fixture
def device():
    torch.npu.set_device(0)
    with dry_device() as device, torch.inference_mode():
        device.launches = []
        yield device


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def moved(device):
    launches, device.launches = device.launches, []
    return [(launch.operation.name, launch.operation.traffic.moved) for launch in launches]


def test_views_are_free_and_a_composite_counts_as_its_parts(device):
    x = empty(8, 16)
    x.reshape(4, 32)[1:].T.to(torch.bfloat16)
    assert moved(device) == []
    F.linear(x.T.reshape(4, 32), empty(100, 32))
    assert moved(device) == [("clone", 2 * 256), ("mm", 256 + 6400 + 800)]
    x.add_(empty(16).expand(8, 16))
    assert moved(device) == [("add_", 256 + 32 + 256)]


def test_a_lookup_and_an_indexed_write_count_only_their_rows(device):
    table, index = empty(100_000, 64), empty(5, dtype=torch.int64)
    table[index] = F.embedding(index, table)
    table.index_copy_(0, index, table[index])
    assert [size for _, size in moved(device)] == [40 + 2 * 5 * 128] * 4


def test_index_fill_counts_the_whole_tensor(device):
    table = empty(100_000, 64).index_fill_(0, empty(5, dtype=torch.int64), 0)
    assert moved(device) == [("index_fill_", 40 + 2 * table.nbytes)]


def test_zeroing_a_block_moves_only_its_pages(device):
    from vllm_npu_spec.cache.declarations import PagedTensor, Pages
    from vllm_npu_spec.cache.grouping import group_layers
    from vllm_npu_spec.cache.pool import Cache
    from vllm_npu_spec.devices import get_device

    get_device().open(0)
    layer = SimpleNamespace(
        per_row={},
        pages=Pages(tuple(PagedTensor(name, 2, 128, torch.bfloat16) for name in ("key", "value"))),
    )
    groupings = group_layers({"layer": layer.pages}, None)
    cache = Cache(get_device(), {"layer": layer}, groupings, (1, 1), 128)
    cache.allocate(1000, 0)
    moved(device)
    cache.zero_blocks([7])
    assert cache.nbytes(1) <= sum(size for _, size in moved(device)) < cache.nbytes(4)


def test_a_grouped_matmul_reads_the_experts_that_tokens_are_expected_to_choose(device):
    weight, ids = empty(4, 64, 32), empty(1, 2, dtype=torch.int32)
    rows, _, counts, _ = torch_npu.npu_moe_init_routing_v2(
        empty(1, 64),
        ids,
        expert_num=8,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, 4],
    )
    torch_npu.npu_grouped_matmul(
        [rows], [weight], group_list=counts, split_item=2, group_type=0, group_list_type=1
    )
    assert device.launches[-1].operation.traffic.weights == weight.nbytes * (1 - (7 / 8) ** 2)


def test_a_replay_counts_and_checks_the_lengths_of_its_update(device):
    from vllm_npu_spec.devices.ascend.graph import AclGraph, Task
    from vllm_npu_spec.ops.graph_params import ROLES, GraphParams, Workspace

    tensors = empty(1, 4, 128), empty(50, 128, 256), empty(50, 128, 256)
    options = dict(
        actual_seq_qlen=[1],
        block_table=empty(1, 8, dtype=torch.int32),
        block_size=128,
        num_query_heads=4,
        num_key_value_heads=2,
        input_layout="TND",
        workspace=empty(MIB),
        out=[empty(1, 4, 128), empty(1, dtype=torch.float32)],
    )
    attend, lengths = torch_npu.npu_fused_infer_attention_score_v2.out, [1]

    def launch(keys):
        attend(*tensors, actual_seq_kvlen=keys, **options)

    def work(params):
        if not params["target"].warm_up:
            params["target"].tasks.append(Task(launch, lengths.copy, is_steady=False))

    graph = AclGraph({role: GraphParams(Workspace()) for role in ROLES}, None, torch.npu.Stream())
    graph.capture(work)
    lengths[0] = 1000
    graph.replay()
    assert [launch.operation.traffic.kv for launch in device.launches] == [1000 * 2 * 256 * 2]
    lengths[0] = 8 * 128 + 1
    with pytest.raises(LimitError, match="block_table is too narrow"):
        graph.replay()


def test_memory_follows_storages_and_graphs_share_their_pools_peak(device):
    def used():
        free, total = torch.npu.mem_get_info()
        return (total - free) // MIB

    view = empty(3 * MIB, dtype=torch.int8)[:1]
    pool, graphs = torch.npu.graph_pool_handle(), [torch.npu.NPUGraph(), torch.npu.NPUGraph()]
    for number, size in enumerate((8, 4)):
        with torch.npu.graph(graphs[number], pool=pool):
            empty(size * MIB, dtype=torch.int8).neg()
    assert (used(), torch.npu.memory_allocated()) == (3 + 2 * 8, 3 * MIB)
    del graphs, view
    assert used() == 0


def test_only_copies_and_numbers_may_come_from_the_host(device):
    x, host = empty(4, 32), torch.ones(32, dtype=torch.bfloat16)
    x.copy_(host) * host[0]
    for work in (
        lambda: x * host,
        lambda: x[torch.tensor([1])],
        lambda: torch_npu.npu_rms_norm(x, host),
        lambda: torch_npu.npu_swiglu(host),
    ):
        with pytest.raises(HostTensorError):
            work()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda x: x.sum().item(), "host read"),
        (lambda x: x.tolist(), "host read"),
        (lambda x: x.copy_(torch.ones(4)), "copies from the host"),
        (lambda x: x.new_tensor([1.0]), "host data"),
        (lambda x: x.double(), "float64"),
        (lambda x: torch.fmax(x, x), "fall back to the CPU"),
    ],
)
def test_a_capture_keeps_the_rigs_rules(device, work, message):
    with pytest.raises(CaptureError, match=message), torch.npu.graph(torch.npu.NPUGraph()):
        work(empty(4))
