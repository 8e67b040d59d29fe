"""Capture and replay. These need a GPU."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.cuda_interpreted.compare import REFERENCE, assert_close, paged_call, randn
from vllm_npu_spec.devices.cuda.device import CudaDevice
from vllm_npu_spec.ops.graph_params import ROLES, GraphParams, Workspace
from vllm_npu_spec.ops.sampling import DrawParams


@pytest.mark.parametrize("dtype", CudaDevice.dtypes, ids=str)
def test_a_replay_reads_new_lengths_and_inputs(dtype):
    device = CudaDevice()
    device.open(0)
    span, (query, cache, scale), _ = paged_call(dtype, [4, 4], [200, 90])
    packed = randn(4, 32, 16, dtype=dtype) / 4, randn(4, 16, 16, dtype=dtype) / 4, 0, 4
    x, logits = randn(8, 16, dtype=dtype), torch.randn(8, 100, device="cuda")
    weights, ids = torch.rand(8, 4, device="cuda").topk(2)
    ids, keys = ids.int(), torch.arange(8, device="cuda")
    settings = DrawParams(*torch.tensor([[0.8, 0, 9, 0.7]] * 8, device="cuda").unbind(1))

    def step(kernels, experts, params):
        attend = kernels.plan_attention(replace(span, graph_params=params.get("target")))
        return (
            attend(query, cache, scale)[0],
            attend(query, cache, scale, with_lse=True),
            kernels.causal_attention(query, query, query, span.layout, scale),
            experts(x, weights, ids),
            kernels.draw(logits, settings, kernels.cutoffs(logits, settings, None), keys),
        )

    graph = device.new_graph({role: GraphParams(Workspace()) for role in ROLES})
    experts = device.kernels.pack_experts(*packed)
    actual = graph.capture(lambda params: step(device.kernels, experts, params))
    for seq_lens in [200, 90], [4, 33]:
        span.seq_lens.copy_(torch.tensor(seq_lens))
        ids.copy_((ids + 1) % 4)
        for tensor in query, x, logits:
            tensor.normal_()
        graph.replay()
        assert_close(actual, step(REFERENCE, REFERENCE.pack_experts(*packed), {}), dtype)
