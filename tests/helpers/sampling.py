"""One comparison for every device that has sampling kernels of its own."""

import torch

from vllm_npu_spec.ops.kernels import Kernels
from vllm_npu_spec.ops.sampling import DrawParams


def assert_samples_as_the_reference(kernels, dtype, device, vocab):
    torch.manual_seed(0)
    rows = [  # temperature, min-p, top-k and top-p
        *([0, 0, vocab, 1], [1, 0, vocab, 1], [2, 0, vocab, 1], [0.01, 0, vocab, 1]),
        *([1, 0, 1, 1], [0.7, 0, 7, 1], [1.5, 0, vocab, 0.8], [0.6, 0, 20, 0.6]),
        *([1, 0, vocab, 1e-9], [1, 0, 40, 0.99], [2, 0.1, vocab, 1], [2, 0.05, 500, 0.7]),
        *([1, 0, 2, 1], [1, 0, vocab, 0.6]),
    ]
    settings = DrawParams(*torch.tensor(rows, device=device).unbind(1))
    logits = 3 * torch.randn(len(rows), vocab, device=device)
    logits[7] -= 50
    logits[9, :-5] = -torch.inf  # A grammar leaves fewer than k, all in the last bucket.
    logits[-2:] = -torch.inf
    logits[-2:, :4] = torch.tensor([0.0, -1.0, 1.0, -0.0])  # Ties with the last one stay.
    logits, reference = logits.to(dtype), Kernels()

    cutoffs, expected = (each.cutoffs(logits, settings, None) for each in (kernels, reference))
    assert torch.equal(logits >= cutoffs[:, None], logits >= expected[:, None])
    assert (logits[-2:, :4] >= cutoffs[-2:, None]).tolist() == [[True, False, True, True]] * 2
    for cut in (cutoffs, None, cutoffs):
        keys = torch.randint(2**32, (len(rows),), device=device)
        drawn = kernels.draw(logits, settings, cut, keys)
        assert torch.equal(drawn, reference.draw(logits, settings, cut, keys))
    for broken in (torch.nan, -torch.inf):
        logits = torch.full_like(logits[:3], broken)
        few = DrawParams(*(column[[0, 1, 7]] for column in settings))
        drawn = kernels.draw(logits, few, kernels.cutoffs(logits, few, None), keys[:3])
        assert all(0 <= token < vocab for token in drawn.tolist())
