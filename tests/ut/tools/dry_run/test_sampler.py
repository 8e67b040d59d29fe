"""What the sampler moves and holds on the Ascend device, at Qwen3's vocabulary."""

from types import SimpleNamespace

import pytest
import torch

from tests.helpers.dry_runs import QWEN, run
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices import get_device
from vllm_npu_spec.sampling import sampler
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.tools.dry_run.engine import dry_device

VOCAB = 151_936


@pytest.mark.parametrize(
    ("options", "most", "sorts"),
    [
        ("--temperature 0.6", 10, False),
        ("--temperature 0.6 --top-k 20 --top-p 0.95", 12, False),
        ("--temperature 0.6 --top-p 0.95", 25, True),
        ("--logprobs 5", 17, False),
    ],
)
def test_passes_over_the_logits(options, most, sorts):
    small = ["--cudagraph-capture-sizes", "16", "--kv-cache-memory-bytes", "1G"]
    decode = run(f"--layers 1 --batch 16 --context 2 {options}", [*QWEN, *small])["decode"]
    assert 2 < decode["sampler_passes"] <= most and decode["off_ai_cores"] == []
    assert any("sort" in row["operator"] for row in decode["by_operator"]) == sorts


def test_peak_memory_with_every_option_at_256_requests(monkeypatch):
    """The sampler's state for each request, and its copies of the logits."""
    model = SimpleNamespace(
        seed=0, get_vocab_size=lambda: VOCAB, logprobs_mode="raw_logprobs", max_logprobs=20
    )
    parallel = SimpleNamespace(data_parallel_index=0)
    config = SimpleNamespace(model_config=model, parallel_config=parallel, num_speculative_tokens=3)
    config.reasoning_config = None
    monkeypatch.setattr(Decisions, "of", lambda config: SimpleNamespace(most_segments=256))
    torch.npu.set_device(0)
    with dry_device(), torch.inference_mode():
        (device := get_device()).open(0)
        logits, index = (
            device.zeros((1024, VOCAB), torch.bfloat16),
            device.zeros((1024,), torch.int64),
        )
        draws = Draws(index, index, index, 3, device.zeros((257, 4096), torch.int32))
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        sampler.Sampler(device, config, 257)(logits, draws, Variant.FULL)
        peak = torch.npu.max_memory_allocated() - before
    assert 5e8 < peak < 2e9
