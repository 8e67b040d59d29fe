"""The hash tables behind prompt lookup, on long texts."""

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from vllm_npu_spec.devices.cpu.device import CpuDevice
from vllm_npu_spec.spec_decode.lookup import NGRAMS
from vllm_npu_spec.spec_decode.matches import Matches
from vllm_npu_spec.state.rows import Rows

K = 3


def follow(text, prompt_len, max_len):
    """The copies that are offered while the text grows by K + 1 tokens a step."""
    device = CpuDevice()
    device.open(0)
    rows = Rows(device, 1, max_len, K)
    matches = Matches(rows, NGRAMS)
    matches.admit(rows.admit(SamplingParams(), text[:prompt_len].tolist(), prompt_len, 0))
    for last in range(prompt_len, len(text) - K, K + 1):
        rows.tokens[0, : last + 1] = torch.from_numpy(text[: last + 1])
        match = matches.find(torch.tensor([0]), torch.tensor([last]), K + 1, K)
        yield match.tokens[0].tolist() == text[last + 1 : last + 1 + K].tolist()


@pytest.mark.parametrize(("length", "least"), [(4000, 0.9), (32_000, 0.85), (130_000, 0.5)])
def test_a_quote_from_the_start_of_a_full_text_is_found_and_followed(length, least):
    """The words are Zipf's, so the short n-grams come again and again."""
    rng, found = np.random.default_rng(0), []
    prompt = rng.zipf(1.3, length) % 50_000
    for start in range(0, 800, 100):
        text = np.concatenate([prompt, prompt[start : start + 80]])
        found += follow(text, length, length + 80)
    assert np.mean(found) > least


def test_the_output_is_searched_too():
    output = np.random.default_rng(0).permutation(1000)[:200]
    found = list(follow(np.concatenate([[1001], output, output]), 1, 512))
    assert not any(found[:50]) and all(found[50:])
