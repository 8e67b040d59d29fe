"""Attention, and what the step assumes of it beyond the vendors' documentation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.proof.compare import (
    DEVICE,
    DTYPE,
    error_of,
    new_graph,
    on_host,
    remark,
    using,
)
from vllm_npu_spec.proof.requests import Requests

DECODES = [4, 127, 128, 129, 254, 600, 9]  # KV lengths around the ends of blocks
REPLAYS = 24


@contextmanager
def by_slack_rows() -> Iterator[None]:
    """On Ascend. That way also takes requests with different numbers of queries in one graph."""
    with ExitStack() as stack:
        for work in ("attention", "latent_attention") if DEVICE.name == "npu" else ():
            stack.enter_context(using(work, "rows_direct"))
        yield


@by_slack_rows()
def _check(*cases: Requests) -> str:
    return remark(*(case.compare() for case in cases))


def paged_attention() -> str:
    lens = [1, 4, 16, 40, 150], [130, 4, 256, 300, 150]
    return _check(Requests(*lens), Requests(*lens, heads=2), Requests([1] * 7, DECODES))


def small_heads() -> str:
    return _check(Requests([1, 4, 70], [130, 260, 70], heads=9, kv_heads=3, head_size=64))


def window() -> str:
    return _check(Requests([1, 4, 4, 150], [300, 20, 34, 150], window=32))


def mla() -> str:
    return _check(Requests([1, 4, 4], [130, 4, 300], heads=6, mla=True))


def slack_rows() -> str:
    """A later draft pass, and a verification with the host a step ahead."""
    return _check(Requests([1] * 7, DECODES, slack=6), Requests([4] * 7, DECODES, slack=3))


def slack_window() -> str:
    return _check(Requests([4] * 7, DECODES, slack=3, window=32))


def slack_mla() -> str:
    return _check(Requests([4] * 7, DECODES, slack=3, mla=True))


def long_mask() -> str:
    return _check(
        Requests([2200], [2200], heads=2, kv_heads=1, head_size=64),
        Requests([4, 4], [2050, 4500], slack=3),
        Requests([4, 4], [2050, 4500], slack=3, window=2100),
    )


def empty_lse() -> str:
    return _check(Requests([4, 4, 1], [130, 0, 2], causal=False, with_lse=True))


def mla_lse() -> str:
    return _check(
        Requests([4, 4, 1], [130, 0, 2], mla=True, causal=False, with_lse=True),
        Requests([1, 1], [130, 7], mla=True, slack=3, with_lse=True),
    )


def shared_blocks() -> str:
    return _check(Requests([4] * 8, list(range(250, 258)), shared=True))


@by_slack_rows()
def event_order() -> str:
    """The host queues every replay without waiting, so an update that overtakes one shows."""
    target = Requests([4] * 3, [300] * 3, slack=3)
    draft = Requests([1] * 3, [300] * 3, heads=4, head_size=64, slack=6)

    def step(params: RoleParams) -> list[Tensor]:
        return [*target.attend(params.get("target")), *draft.attend(params.get("draft"))]

    graph = new_graph()
    outputs = graph.capture(step)
    lengths, want, got = torch.randint(8, 300, (REPLAYS, 3)).tolist(), [], []
    for target.seq_lens in lengths:
        draft.seq_lens = target.seq_lens
        want.append(target.expected() + draft.expected())
    # A queue only forms behind slow work. On CPU tensors there is none to form.
    ballast = DEVICE.zeros((8 if DEVICE.torch_device.type == "cpu" else 8192,) * 2, DTYPE)
    for seq_lens in lengths:
        ballast @ ballast
        target.set_lengths(seq_lens)
        draft.set_lengths(seq_lens)
        graph.replay()
        got.append([output.clone() for output in outputs])
    return remark(*(error_of(on_host(got[i]), want[i], f"in replay {i}") for i in range(REPLAYS)))
