"""Data-parallel ranks that share experts launch one step for each turn of vLLM's loop."""

import re

import pytest

from tests.helpers.configs import configure
from tests.helpers.data_parallel import DP, EP, complete, flags_for
from tests.helpers.server import serve


@pytest.mark.parametrize(("family", "depth"), [("qwen3_moe", 2), ("llama", 3)])
def test_only_ranks_that_share_experts_are_held_to_one_step_ahead(zoo, family, depth):
    config = configure(zoo.target(family), data_parallel_size=2, async_scheduling_depth=3)
    assert config.max_concurrent_batches == depth


@pytest.mark.slow
def test_a_grammar_joins_a_running_request_under_deep_async_scheduling(zoo, tmp_path):
    """Ranks meet in vLLM's own collective after each turn here, so one late step hangs them."""
    flags = [*flags_for(zoo.target("qwen3_moe"), None), *DP, *EP]
    flags += ["--async-scheduling-depth", 3, "--dp-sync-interval", 1]
    with serve(tmp_path, *flags) as server:
        stream = complete(server, [1, 2], 190, rank=0, stream=True)
        next(stream)
        reply = server.client.completions.create(
            model="tiny",
            prompt=[1, 2],
            extra_body={"structured_outputs": {"regex": "[a-z]{9}"}},
            extra_headers={"X-data-parallel-rank": "0"},
            timeout=60,
        )
        assert re.fullmatch("[a-z]{9}", reply.choices[0].text)
        assert list(stream)[-1].choices[0].finish_reason == "length"
