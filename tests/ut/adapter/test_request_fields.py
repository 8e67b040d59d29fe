"""Nothing is silently ignored: these fail when vLLM gains a field that nobody has looked at."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.config import SpeculativeConfig
from vllm.exceptions import VLLMValidationError

from vllm_npu_spec.adapter.refusals import requests, speculation

SETTINGS_PAGE = Path(__file__).parents[3] / "docs" / "settings.md"
REFUSED_SPECULATIVE_FIELDS = {
    "tensor_parallel_size",
    "draft_enable_eplb",
    "moe_backend",
    "attention_backend",
    "kv_cache_dtype",
    "draft_lm_head_quantization",
    "parallel_drafting",
    "enable_adaptive_verification",
    "prefill_context_kv_only",
    "speculator_options",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
    "dspark_draft_topk",
    "xpress_topc",
    "fly_window_size",
    "fly_entropy_threshold",
    "fly_entropy_top_k",
    "draft_temperature_scale",
    "prefill_skip_draft_verification",
}


def test_each_sampling_field_is_supported_or_refused():
    fields = [name for name in SamplingParams.__struct_fields__ if not name.startswith("_")]
    known = [*requests.SAMPLER_FIELDS, *requests.ENGINE_FIELDS, *requests.REFUSED_FIELDS]
    assert sorted(known) == sorted(fields)


def test_each_speculative_field_is_supported_or_refused():
    fields = [field.name for field in dataclasses.fields(SpeculativeConfig)]
    assert sorted([*speculation.SUPPORTED_FIELDS, *REFUSED_SPECULATIVE_FIELDS]) == sorted(fields)


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "prompt_logprob_token_ids": np.array([[1, 2], [3, 4]]),
        "trace_decode_token_ids": [1],
        "watermarking": True,
        "extra_args": {"a": 1},
    }.items(),
)
def test_a_refusal_names_its_field(name, value):
    params = SamplingParams()
    requests.check_request(params)
    setattr(params, name, value)
    with pytest.raises(VLLMValidationError, match=f"does not support {name}"):
        requests.check_request(params)


def test_the_support_table_lists_every_request_field():
    page = SETTINGS_PAGE.read_text()
    names = [*requests.SAMPLER_FIELDS, *requests.REFUSED_FIELDS]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_of_the_extra_args_only_a_connectors_are_admitted():
    transfer = {"kv_transfer_params": {"do_remote_decode": True}}
    requests.check_request(SamplingParams(extra_args=transfer))
    with pytest.raises(VLLMValidationError, match=r"does not support extra_args.*'other'"):
        requests.check_request(SamplingParams(extra_args=transfer | {"other": 1}))
    with pytest.raises(VLLMValidationError, match="kv_transfer_params must be an object"):
        requests.check_request(SamplingParams(extra_args={"kv_transfer_params": "yes"}))
