"""Each token's experts equal transformers', through drafts, chunks, cached prefixes and ranks."""

import base64
import io
from functools import partial

import numpy as np
import pytest
import torch

from tests.helpers.data_parallel import DP, EP, complete, flags_for
from tests.helpers.engine import (
    EXACT,
    counters,
    engine,
    greedy,
    prompts_of,
    run,
    stats_of,
    with_good_drafter,
)
from tests.helpers.models.hybrid import HYBRIDS
from tests.helpers.routing import is_router
from tests.helpers.server import serve

pytestmark = pytest.mark.skipif(not EXACT, reason="half precision settles near ties either way")
slow = partial(pytest.param, marks=pytest.mark.slow)


@torch.no_grad()
def assert_routes(target, text, routes, start=0):
    found, depth = {}, target.module.config.get_text_config().num_hidden_layers

    def note(layer, _, __, out):
        found[layer] = out[2].sort().values.numpy()

    hooks = [
        module.register_forward_hook(partial(note, int(name.split("layers.")[1].split(".")[0])))
        for name, module in target.module.named_modules()
        if is_router(module)
    ]
    target.module(torch.tensor([text[:-1]]))
    for hook in hooks:
        hook.remove()
    dense = np.zeros((len(text) - 1, 2), int)
    expected = np.stack([found.get(layer, dense) for layer in range(depth)], 1)
    np.testing.assert_array_equal(np.sort(routes), expected[start:])


@pytest.mark.parametrize("family", ["deepseek", "qwen3_5_moe", slow("qwen3_moe")])
def test_for_each_token_that_stands(zoo, family):
    target, spec = with_good_drafter(zoo, family, 3)
    prompts = prompts_of(1, 6, 150, 20)
    options = dict(enable_return_routed_experts=True, max_num_batched_tokens=64, max_num_seqs=4)
    with engine(target, spec, [2, 8], **options) as llm:
        for params in (greedy(20), greedy(20, temperature=0.7, routed_experts_prompt_start=1)):
            results = run(llm, prompts, params)
            for prompt, result in zip(prompts, results, strict=True):
                output, start = result.outputs[0], params.routed_experts_prompt_start
                assert_routes(target, prompt + list(output.token_ids), output.routed_experts, start)
        assert results[2].num_cached_tokens > 0
        llm.collective_rpc("reload_weights")  # which resets the cache with a step in flight
        riding = prompts_of(3, 4) if family in HYBRIDS else prompts_of(3, 10)
        for prompt, result in zip(riding, run(llm, riding), strict=True):
            output = result.outputs[0]
            assert_routes(target, prompt + list(output.token_ids), output.routed_experts)
        (verified, accepted), stats = counters(llm), stats_of(llm)
        assert 0 < sum(accepted) < sum(verified)
        assert stats["replays"] == stats["decode_steps"] and stats["prefill_replays"]


@pytest.mark.slow
def test_with_data_and_tensor_parallel_experts(zoo, tmp_path):
    target, spec = with_good_drafter(zoo, "deepseek", 3)
    flags = *DP, *EP, "--tensor-parallel-size", 2, "--enable-return-routed-experts"
    with serve(tmp_path, *flags_for(target, spec), *flags) as server:
        for rank, prompt in enumerate(prompts_of(5, 75)):
            (choice,) = complete(server, prompt, 12, rank).choices
            routes = np.load(io.BytesIO(base64.b64decode(choice.routed_experts)))
            assert_routes(target, prompt + choice.token_ids, routes)
