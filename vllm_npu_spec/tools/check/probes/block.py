"""A block drafter's attention, with lengths that the host knows only as bounds."""

import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.ops.reference import read_pages
from vllm_npu_spec.proof.compare import DEVICE, compare, on_device, remark
from vllm_npu_spec.proof.requests import Requests
from vllm_npu_spec.tools.check.probes.attention import DECODES, by_slack_rows


def _check(size: int, slack: int, window: int | None = None) -> float | None:
    """Every key past a request's length is random, as those of rejected tokens would be."""
    lengths = [max(length, size + 1) for length in DECODES]
    case = Requests([size] * len(lengths), lengths, slack=slack)
    scale, group = case.head_size**-0.5, case.heads // case.kv_heads
    blocks: list[list[Tensor]] = []
    want: list[Tensor] = []
    for query, table, length in zip(case.query.split(size), case.table, lengths, strict=True):
        cached = [read_pages(pages, table, length) for pages in case.cache]
        blocks.append([x[-size:] for x in cached])
        key, value = (x.float().repeat_interleave(group, 1) for x in cached)
        age = torch.arange(length - size, length)[:, None] - torch.arange(length)
        scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
        weights = scores.masked_fill(age >= (window or length), -torch.inf).softmax(-1)
        want.append(torch.einsum("hqk,khd->qhd", weights, value))
    key, value = on_device([torch.cat(parts) for parts in zip(*blocks, strict=True)])

    def attend(params: RoleParams) -> Tensor:
        paged, cache, query, _ = case.on_device(params.get("draft"))
        return DEVICE.kernels.plan_block(paged.span, window)(query, key, value, cache, scale)

    return compare(attend, torch.cat(want))


@by_slack_rows()
def block_attention() -> str:
    """With the host a step ahead: at K = 3, at K = 15, and at K = 1 with one query."""
    return remark(_check(4, 6), _check(16, 30), _check(1, 2), _check(8, 14, window=32))
