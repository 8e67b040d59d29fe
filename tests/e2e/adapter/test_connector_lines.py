"""vllm-ascend's connector lines, and the calls of its proxy."""

from types import SimpleNamespace

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.exceptions import VLLMValidationError

from tests.helpers.disaggregated import (
    MOONCAKE,
    assert_blocks_return,
    assert_only_replays,
    side,
    step_until,
)
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    assert_greedy,
    engine,
    generate,
    greedy,
    prompts_of,
    stats_of,
)
from tests.helpers.server import free_port
from vllm_npu_spec.adapter.connectors.configure import VLLM_ASCEND_NAMES, configure_connector
from vllm_npu_spec.devices import get_device

FOR_THE_PREFILLER = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
)


def line(role, name="MooncakeConnectorV1", decode=1):
    sizes = {"prefill": {"dp_size": 1, "tp_size": 1}, "decode": {"dp_size": 1, "tp_size": decode}}
    return {
        "kv_connector": name,
        "kv_role": role,
        "kv_port": str(free_port()),
        "engine_id": "0",
        "kv_buffer_device": "npu",
        "kv_connector_extra_config": sizes
        | {"use_ascend_direct": True, "mooncake_protocol": "tcp"},
    }


def prefill(prefiller, prompt):
    name = prefiller.submit(prompt, dict(FOR_THE_PREFILLER), greedy(1, min_tokens=1))
    step_until(lambda: name in prefiller.results, prefiller)
    return prefiller.results[name].kv_transfer_params


@pytest.mark.skipif(not MOONCAKE, reason="needs Mooncake's library")
def test_a_proxy_that_names_no_transfer_and_two_prefillers_with_one_id(zoo, plugin_log):
    target, (*prompts, other) = zoo.target(), prompts_of(9, BLOCK + 3, 9)

    def server(role):
        return side(target, None, role, kv_transfer_config=line(role), batch_sizes=[1])

    with server("kv_producer") as one, server("kv_producer") as two, server("kv_consumer") as last:
        for prefiller, prompt in zip((one, two), prompts, strict=True):
            output = last.decode(prompt, prefill(prefiller, prompt), prefiller)
            assert_greedy(target, [prompt], [list(output.token_ids)])
        assert_only_replays(stats_of(last.llm))
        # For a call with several prompts, the decoder gets the answer for one of them.
        transfer = prefill(one, prompts[0])
        assert "transfer_id" not in transfer  # The server would append to it.
        for prompt in (other, prompts[0]):
            output = last.decode(prompt, dict(transfer), one)
            assert_greedy(target, [prompt], [list(output.token_ids)])
        assert "they are for another prompt" in plugin_log.text
        assert_blocks_return(one, two, last)


@pytest.mark.skipif(MOONCAKE, reason="does not depend on the transport")
class TestRefusals:
    @pytest.mark.parametrize("name", VLLM_ASCEND_NAMES)
    def test_a_line_that_cannot_be_served(self, name):
        transfer = KVTransferConfig(**line("kv_consumer", name, decode=2))
        message = "does not divide" if "npu" in DEVICE else "does not serve the .*NixlConnector"
        with pytest.raises(ValueError, match=message):
            configure_connector(SimpleNamespace(kv_transfer_config=transfer), get_device())

    def test_a_foreign_peer(self, zoo):
        with engine(zoo.target(), enforce_eager=True) as llm:
            for key, message in (("remote_ptp_size", "both sides"), ("metaserver", "layerwise")):
                transfer = {"do_remote_prefill": True, key: 1}
                with pytest.raises(VLLMValidationError, match=message):
                    generate(llm, [[1]], greedy(extra_args={"kv_transfer_params": transfer}))

    def test_none_for_a_lone_rank_with_a_number(self, zoo):
        config = EngineArgs(zoo.target().path, data_parallel_rank=0).create_engine_config()
        assert not config.parallel_config.data_parallel_external_lb
