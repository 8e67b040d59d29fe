"""The CPU's compiled lookup against the plain one, which the cards run."""

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from vllm_npu_spec.devices.cpu.device import CpuDevice
from vllm_npu_spec.ops.lookup import LookupKernels
from vllm_npu_spec.spec_decode.lookup import Lookup
from vllm_npu_spec.state.rows import Rows

K, VOCAB, REQUESTS, STEPS = 3, 12, 4, 40


def history(kernels, at_once):
    """Steps on random text of a few words, where matches and ties abound."""
    device = CpuDevice()
    device.open(0)
    device.kernels.lookup = kernels or device.kernels.lookup
    rows, rng = Rows(device, REQUESTS, 256, K), np.random.default_rng(0)
    lookup, index = Lookup(rows, VOCAB), torch.arange(REQUESTS)
    text = torch.from_numpy(rng.zipf(1.5, (REQUESTS, 256)) % VOCAB)
    last = torch.tensor([1, 2, 9, 30])
    for row, length in enumerate(last.tolist()):
        params = SamplingParams(temperature=row % 2)
        lookup.admit(rows.admit(params, text[row, :length].tolist(), length, 0))
    rows.tokens[:REQUESTS, :256] = text
    for _ in range(STEPS):
        contests, drafts = lookup.begin(index, last, K + 1, K), []
        for _ in range(K // at_once):
            logits = torch.from_numpy(rng.normal(size=(REQUESTS * at_once, VOCAB))).float()
            ranked, ids = logits.topk(10)
            drafts.append(contests.settle(ids[:, 1], ranked, ids).view(REQUESTS, -1))
        lookup.end(index, contests)
        drafts, drawn = torch.cat(drafts, 1), text.gather(1, last[:, None] + 1 + torch.arange(K))
        accepted = (drafts == drawn).cumprod(1).sum(1)
        copied = lookup.learn(index, drawn, torch.full_like(last, K), accepted)
        yield drafts, copied, *(x.clone() for x in (*lookup.trust, *lookup.matches.search[:2]))
        last = last + accepted + 1


@pytest.mark.parametrize("at_once", [1, K])
def test_it_drafts_and_learns_as_the_plain_one(at_once):
    ours, plain = list(history(None, at_once)), list(history(LookupKernels(), at_once))
    torch.testing.assert_close(ours, plain)
    assert sum(step[1] for step in ours) > 10
