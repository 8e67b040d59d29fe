"""Prefill on one engine and decode on another, over a real transport on the loopback address.

These run on NIXL. Two tests, one here and one in `test_connector_fleet.py`, run them on Mooncake.
"""

import os
import shutil
import socket
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import psutil
import pytest
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.exceptions import VLLMValidationError

from tests.helpers.disaggregated import (
    MOONCAKE,
    assert_blocks_return,
    assert_load_fails,
    assert_only_replays,
    disaggregate,
    drafts_after_transfer,
    run_on_mooncake,
    side,
    step_until,
    transfer_config,
)
from tests.helpers.drafts import assert_best_drafts
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    EXACT,
    NO_LOOKUP,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    prompts_of,
    stats_of,
    with_good_drafter,
    worker_of,
)
from tests.helpers.models import heads
from tests.helpers.models.targets import make_target
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.steps import assert_acceptance_is_due
from vllm_npu_spec.adapter.connectors.configure import configure_connector
from vllm_npu_spec.devices import get_device

slow = pytest.mark.slow
slow_off_cpu = [] if DEVICE == "cpu" else [slow]
on_nixl = pytest.mark.skipif(MOONCAKE, reason="does not depend on the transport")
# Around a block's end, and in several chunks.
PROMPTS = prompts_of(1, 9, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 150)


def but(prompt, place):
    """The same prompt, but for one token."""
    return [*prompt[:place], 1 if prompt[place] == 0 else 0, *prompt[place + 1 :]]


def with_k(spec, k):
    return spec | {"num_speculative_tokens": k}


@pytest.mark.parametrize(
    "family",
    ["deepseek", *(pytest.param(name, marks=slow) for name in ("llama", "glm5", "qwen3_5_moe"))],
)
def test_two_servers_equal_one(zoo, family):
    target, spec = with_good_drafter(zoo, family, 3)
    sampled = SamplingParams(temperature=0.8, top_p=0.9, seed=5, max_tokens=24, ignore_eos=True)
    prompts, params = [*PROMPTS, *prompts_of(40, seed=1)], [greedy(24)] * len(PROMPTS) + [sampled]
    with engine(target, spec, [8], **NO_LOOKUP) as single:
        expected = generate(single, prompts, params)
    with (
        side(target, with_k(spec, 1), "kv_producer", max_num_batched_tokens=96) as prefiller,
        side(target, spec, "kv_consumer", **NO_LOOKUP) as decoder,
    ):
        outputs = disaggregate(prefiller, decoder, prompts, params)
        assert_only_replays(stats_of(decoder.llm))
    assert_greedy(target, PROMPTS, outputs[:-1])
    if EXACT:
        assert outputs == expected
        accepted = [sum(step.accepted for step in llm.steps) for llm in (decoder.llm, single)]
        assert accepted[0] == accepted[1] > 15
    else:
        steps = [step for step in decoder.llm.steps if step.text[:40] != prompts[-1]]
        assert_acceptance_is_due(steps, good_drafter_logits(zoo, family))


@slow
@pytest.mark.parametrize("family", ["qwen3", "kimi_k25"])
def test_an_eagle3_head_drafts_from_the_keys_that_its_prefiller_stored(zoo, family):
    """Kimi's pages are latents, and its head's are keys and values."""
    target, (prompt,) = zoo.target(family, num_hidden_layers=4), prompts_of(BLOCK + 9)
    head = heads.specforge(zoo, target)
    with (
        side(target, drafted_by(head, 1, "eagle3"), "kv_producer") as prefiller,
        side(target, drafted_by(head, 3, "eagle3"), "kv_consumer") as decoder,
    ):
        states = drafts_after_transfer(prefiller, decoder, target, prompt)
    assert_best_drafts([states], partial(head.module.drafts, target.module), 3)


@pytest.mark.parametrize("pair", [pytest.param("llama", marks=slow_off_cpu)], indirect=True)
class TestOnePair:
    @pytest.fixture(scope="class")
    def pair(self, request, zoo):
        target, spec = with_good_drafter(zoo, request.param, 3)
        small = {"max_model_len": 3 * BLOCK, "num_gpu_blocks_override": 7}
        with (
            side(target, spec, "kv_producer") as prefiller,
            side(target, spec, "kv_consumer", **small) as decoder,
        ):
            yield target, prefiller, decoder

    def test_the_decoder_loads_only_what_its_prefix_cache_lacks(self, pair, monkeypatch):
        target, prefiller, decoder = pair
        (text,) = prompts_of(2 * BLOCK + 9, seed=2)
        before, connector, loaded = stats_of(decoder.llm), decoder.scheduler.connector, []
        told = Mock(wraps=connector.update_state_after_alloc)
        monkeypatch.setattr(connector, "update_state_after_alloc", told)
        for prompt in (text[: BLOCK + 5], text, text):
            told.reset_mock()
            assert_greedy(target, [prompt], disaggregate(prefiller, decoder, [prompt], [greedy(6)]))
            loaded.append(sum(call.args[2] for call in told.call_args_list))
        assert loaded == [BLOCK + 5, BLOCK + 9, 9]
        assert_only_replays(stats_of(decoder.llm), before)

    def test_the_decoder_preempts(self, pair):
        target, prefiller, decoder = pair
        prompts, prefills = prompts_of(*[BLOCK - 12] * 3, seed=3), stats_of(decoder.llm)
        transfers = [prefiller.prefill(prompt) for prompt in prompts]
        # Each grows to three blocks, and the decoder has six.
        names = list(map(decoder.submit, prompts, transfers, [greedy(BLOCK + 30)] * 3))
        step_until(lambda: all(name in decoder.results for name in names), prefiller, decoder)
        outputs = [list(decoder.results[name].outputs[0].token_ids) for name in names]
        assert [len(output) for output in outputs] == [BLOCK + 30] * 3
        assert_greedy(target, prompts, outputs)
        assert stats_of(decoder.llm)["prefill_steps"] > prefills["prefill_steps"]
        assert_blocks_return(prefiller, decoder)

    @pytest.mark.parametrize("steps", [0, 1])
    def test_a_client_hangs_up_before_or_during_the_transfer(self, pair, steps):
        _, prefiller, decoder = pair
        (prompt,) = prompts_of(50, seed=4 + steps)
        name = decoder.submit(prompt, prefiller.prefill(prompt), greedy())
        for _ in range(steps):
            decoder.step()
        assert prefiller.holds_blocks()
        decoder.llm.llm_engine.abort_request([name])
        assert_blocks_return(prefiller, decoder)

    def test_a_prompt_whose_first_token_stops_it(self, pair):
        _, prefiller, decoder = pair
        (prompt,) = prompts_of(20, seed=6)
        params = greedy(1, allowed_token_ids=[7], stop_token_ids=[7])
        transfer = prefiller.prefill(prompt, params)
        output = decoder.decode(prompt, transfer, prefiller, params=params)
        assert (list(output.token_ids), output.finish_reason) == ([7], "stop")
        assert_blocks_return(prefiller, decoder)

    def test_unusable_parameters_leave_the_decoder_to_prefill(self, pair, plugin_log):
        target, prefiller, decoder = pair
        (prompt,) = prompts_of(BLOCK + 5, seed=7)
        good = prefiller.prefill(prompt)
        cases = [
            ({"do_remote_prefill": True}, "missing required field"),
            (good | {"remote_engine_id": ["a"]}, "remote_engine_id"),
            (good | {"do_remote_decode": True}, "both set"),
            ({"do_remote_decode": True, "transfer_id": "a"}, "is a kv_consumer")
            if MOONCAKE
            else (good | {"remote_block_ids": [[1]]}, "tokens in 1 blocks"),
            (good, None),
            (good, "has used them"),
        ]
        for transfer, warning in cases:
            plugin_log.clear()
            output = decoder.decode(prompt, transfer, prefiller, params=greedy(3))
            assert_greedy(target, [prompt], [list(output.token_ids)])
            assert warning in plugin_log.text if warning else "without a KV" not in plugin_log.text
        assert_blocks_return(prefiller, decoder)

    @pytest.mark.parametrize("place", [0, BLOCK + 3, 2 * BLOCK + 4])
    def test_another_prompts_blocks_fail_the_load(self, pair, place, plugin_log):
        target, prefiller, decoder = pair
        (prompt,) = prompts_of(2 * BLOCK + 5, seed=10 + place)
        assert_load_fails(prefiller, decoder, target, prompt, prefiller.prefill(but(prompt, place)))
        assert "did not get the blocks of its prompt" in plugin_log.text

    def test_a_block_after_another_prefix_fails_the_load(self, pair):
        """The decoder has the first block, in which the two differ, and loads only the second."""
        target, prefiller, decoder = pair
        (prompt,) = prompts_of(BLOCK + 5, seed=8)
        decoder.decode(prompt, None, params=greedy(1))
        assert_load_fails(prefiller, decoder, target, prompt, prefiller.prefill(but(prompt, 0)))

    def test_the_cache_salts_must_be_equal(self, pair):
        target, prefiller, decoder = pair
        prompt, other = prompts_of(BLOCK + 5, BLOCK + 5, seed=9)
        transfer, before = prefiller.prefill(prompt, salt="a"), stats_of(decoder.llm)
        output = decoder.decode(prompt, transfer, prefiller, salt="a")
        assert_greedy(target, [prompt], [list(output.token_ids)])
        assert_only_replays(stats_of(decoder.llm), before)
        transfer = prefiller.prefill(other, salt="a")
        assert_load_fails(prefiller, decoder, target, other, transfer, salt="b")

    def test_blocks_that_a_plain_request_left_in_the_prefillers_cache_cross(self, pair):
        target, prefiller, decoder = pair
        (prompt,), before = prompts_of(2 * BLOCK + 5, seed=11), stats_of(decoder.llm)
        prefiller.decode(prompt, None, params=greedy(1))
        assert_greedy(target, [prompt], disaggregate(prefiller, decoder, [prompt], [greedy(6)]))
        assert list(prefiller.results.values())[-1].num_cached_tokens == 2 * BLOCK
        assert_only_replays(stats_of(decoder.llm), before)

    @pytest.mark.skipif(MOONCAKE, reason="its parameters name no blocks")
    def test_block_ids_in_reverse_fail_the_load(self, pair):
        target, prefiller, decoder = pair
        (prompt,) = prompts_of(2 * BLOCK + 5, seed=12)
        transfer = prefiller.prefill(prompt)
        transfer["remote_block_ids"] = [transfer["remote_block_ids"][0][::-1]]
        assert_load_fails(prefiller, decoder, target, prompt, transfer)

    @pytest.mark.skipif(not MOONCAKE, reason="NIXL's side channel has a setting for its address")
    def test_mooncake_listens_only_on_the_address_that_it_announces(self, pair):
        sockets = psutil.Process().net_connections("tcp")
        listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
        assert {address.ip for address in listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        workers = [worker_of(each.llm)._steps.connector.kv_connector for each in pair[1:]]
        ports = {each.connector_worker.rpc_port for each in workers}
        ports.add(int(pair[1].env["VLLM_MOONCAKE_BOOTSTRAP_PORT"]))
        assert ports < {address.port for address in listening}
        for address in listening:  # No socket that was replaced still holds its port.
            socket.create_server(("127.0.0.2", address.port)).close()

    @pytest.mark.skipif(not MOONCAKE, reason="Mooncake's own variable")
    def test_mooncake_outwaits_the_retries_of_rdma(self, pair):
        transport = int(os.environ["ASCEND_TRANSFER_TIMEOUT"]) / 1000
        assert 8 * 4.3 < transport < int(os.environ["MC_TRANSFER_TIMEOUT"])  # a try and 7 retries


@pytest.mark.skipif(DEVICE != "npu-sim" or MOONCAKE, reason="Mooncake is Ascend's connector")
def test_one_pair_on_mooncake():
    run_on_mooncake(f"{__file__}::TestOnePair", "-k", "mooncake or prompts_blocks or cache_lacks")


@pytest.mark.parametrize("policy", [pytest.param("fail", marks=slow), "recompute"])
@pytest.mark.skipif(DEVICE == "npu-sim" and not MOONCAKE, reason="npu-sim has it on Mooncake")
def test_parameters_used_again_after_the_prefiller_reused_the_blocks(zoo, policy):
    target, (prompt, other) = zoo.target(), prompts_of(BLOCK + 9, 3 * BLOCK - 9)
    small = {"max_model_len": 3 * BLOCK, "num_gpu_blocks_override": 4, "enforce_eager": True}
    with (
        side(target, None, "kv_producer", answers_idle=True, **small) as prefiller,
        side(target, None, "kv_consumer", **small) as first,
        side(target, None, "kv_consumer", policy, **small) as second,
    ):
        transfer = prefiller.prefill(prompt)
        expected = first.decode(prompt, transfer, prefiller).token_ids
        assert_greedy(target, [prompt], [list(expected)])
        assert_blocks_return(prefiller)
        prefiller.decode(other, None, params=greedy(1))  # It takes every block.
        if policy == "fail":
            assert_load_fails(prefiller, second, target, prompt, transfer)
        else:
            output = second.decode(prompt, transfer, prefiller)
            assert_greedy(target, [prompt], [list(output.token_ids)])
            assert stats_of(second.llm)["prefill_steps"] == 1


@slow
@pytest.mark.skipif(MOONCAKE, reason="its decoder always loads the whole prompt")
def test_a_head_needs_the_token_after_the_last_that_it_loads(zoo):
    """The prefiller had only the start of the prompt, so its last key saw a sampled token."""
    target, spec = with_good_drafter(zoo, "deepseek", 1)
    (prompt,) = prompts_of(BLOCK + 9)
    with (
        side(target, spec, "kv_producer", enforce_eager=True) as prefiller,
        side(target, spec, "kv_consumer", enforce_eager=True) as decoder,
    ):
        assert_load_fails(prefiller, decoder, target, prompt, prefiller.prefill(prompt[:BLOCK]))


@pytest.fixture
def dead_port():
    with socket.socket() as held:  # It never listens.
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def wrong_parameters(dead_port):
    """Functions from good parameters to the fields that spoil them."""
    if MOONCAKE:
        address = f"http://127.0.0.1:{dead_port}"
        return [
            lambda good: {"remote_bootstrap_addr": address},
            lambda good: {"remote_engine_id": "another"},
        ]

    def with_id(good, old, new, **sizes):
        return {"remote_engine_id": good["remote_engine_id"].replace(old, new), **sizes}

    return [
        lambda good: {"tp_size": 2},
        lambda good: {"pp_size": 2},
        lambda good: {"dcp_size": 2},
        lambda good: with_id(good, "-tp1", "-tp2", tp_size=2),
        lambda good: with_id(good, "-pp1", "-pp2", pp_size=2),
        lambda good: {"remote_engine_id": "another" + good["remote_engine_id"]},
        lambda good: {"remote_port": dead_port},
        lambda good: {"remote_registration_generation": 99},
        lambda good: {"remote_block_ids": [[2**31 - 1]]},
    ]


@slow
def test_wrong_parameters_on_first_contact_affect_only_their_request(zoo, dead_port):
    """Each case has a new decoder, and a good request that arrives in the same step."""
    target, small = zoo.target(), {"enforce_eager": True}
    with side(target, None, "kv_producer", **small) as prefiller:
        for seed, spoil in enumerate(wrong_parameters(dead_port)):
            prompts = prompts_of(9, 9, 9, seed=seed)
            with side(target, None, "kv_consumer", **small) as decoder:
                bad, beside, later = map(prefiller.prefill, prompts)
                for good in (beside, later):  # Or the decoder would report the prefiller's count.
                    good.pop("remote_prefill_cached_tokens", None)
                transfers, params = [bad | spoil(bad), beside], [greedy(4)] * 2
                names = set(map(decoder.submit, prompts, transfers, params))
                step_until(partial(names.issubset, decoder.results), prefiller, decoder)
                decoder.decode(prompts[2], later, prefiller, params=greedy(4))
                assert_blocks_return(decoder)
            for result in decoder.results.values():
                prompt, output = result.prompt_token_ids, result.outputs[0]
                if prompt != prompts[0]:
                    assert output.finish_reason == "length", spoil(bad)
                    assert result.num_cached_tokens >= 8, spoil(bad)
                if output.finish_reason != "error":
                    assert_greedy(target, [prompt], [list(output.token_ids)])


@slow
@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_lease_that_ends_frees_the_blocks_and_fails_the_load(zoo, policy):
    """The client hangs up between the two calls, and comes back too late."""
    target, (prompt, other) = zoo.target(), prompts_of(70, 70)
    with (
        side(target, None, "kv_producer", lease=1) as prefiller,
        side(target, None, "kv_consumer", policy) as decoder,
    ):
        transfer = prefiller.prefill(prompt)
        assert prefiller.holds_blocks()
        assert_blocks_return(prefiller)
        output = decoder.decode(prompt, transfer, prefiller)
        if policy == "fail":
            assert (list(output.token_ids), output.finish_reason) == ([], "error")
        else:
            assert_greedy(target, [prompt], [list(output.token_ids)])
            assert stats_of(decoder.llm)["prefill_steps"] == 1
        assert_blocks_return(prefiller, decoder)
        assert_greedy(target, [other], generate(decoder.llm, [other]))


@slow
def test_servers_that_disagree_transfer_nothing(zoo, vllm_log):
    """The last decoder has other weights under the prefiller's path, which vLLM takes as equal."""
    original, spec = with_good_drafter(zoo, "llama", 2)
    target, other = zoo.save(original.module), zoo.save(make_target("llama", seed=9))
    cases = [
        (target, None, {}, "drafter=draft_model-"),
        (target, drafted_by(other, 2), {}, "drafter=draft_model-"),
        (Checkpoint(target.path, other.module), spec, {}, "model="),
    ]
    with side(target, spec, "kv_producer", enforce_eager=True) as prefiller:
        for seed, (model, drafter, options, term) in enumerate(cases):
            if model is not target:
                shutil.rmtree(target.path)
                shutil.copytree(other.path, target.path)
            with side(model, drafter, "kv_consumer", enforce_eager=True, **options) as decoder:
                (prompt,) = prompts_of(20, seed=seed)
                vllm_log.clear()
                output = decoder.decode(prompt, prefiller.prefill(prompt), prefiller)
                assert (list(output.token_ids), output.finish_reason) == ([], "error")
                assert "both servers need" in vllm_log.text and term in vllm_log.text
                assert_blocks_return(decoder)


@slow
@pytest.mark.skipif(DEVICE != "npu-sim", reason="only Ascend has two layouts of MLA's cache")
def test_servers_that_store_latents_differently_transfer_nothing(zoo, vllm_log):
    target, (prompt,) = zoo.target("deepseek"), prompts_of(20)
    plain = {"additional_config": {"npu_spec": {"fused": False}}}
    with (
        side(target, None, "kv_producer", enforce_eager=True) as prefiller,
        side(target, None, "kv_consumer", enforce_eager=True, **plain) as decoder,
    ):
        output = decoder.decode(prompt, prefiller.prefill(prompt), prefiller)
    assert (list(output.token_ids), output.finish_reason) == ([], "error")
    assert "latents=" in vllm_log.text


@on_nixl
def test_without_a_connector_the_parameters_are_ignored(zoo, vllm_log):
    target, prompts = zoo.target(), prompts_of(9)
    with engine(target, enforce_eager=True) as llm:
        params = greedy(4, extra_args={"kv_transfer_params": {"do_remote_prefill": True}})
        assert_greedy(target, prompts, generate(llm, prompts, params))
        assert "no KVConnector found" in vllm_log.text
        with pytest.raises(VLLMValidationError, match="kv_transfer_params must be an object"):
            generate(llm, prompts, greedy(extra_args={"kv_transfer_params": "yes"}))


@on_nixl
def test_nixl_refuses_a_gqa_head_under_context_parallelism(zoo):
    target = zoo.target("kimi_k25", num_hidden_layers=4)
    spec = drafted_by(heads.specforge(zoo, target), 3, "eagle3")
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    args = EngineArgs(
        target.path,
        speculative_config=spec,
        kv_transfer_config=KVTransferConfig(**transfer_config("kv_both")),
        **ranks,
    )
    with (
        patch.dict(get_device().connectors, NixlConnector={}),
        pytest.raises(ValueError, match=r"has GQA.*Remove --decode-context-parallel-size"),
    ):
        args.create_engine_config()


@on_nixl
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_connector": "LMCacheConnectorV1"}, "per-layer hook"),
        ({"kv_connector_module_path": "mine"}, "connector mine."),
        ({"kv_connector_extra_config": {"transfer_mode": "push"}}, "transfer_mode"),
        ({"kv_connector_extra_config": {"transfer_mode": "layerwise"}}, "transfer_mode"),
        ({"enable_kv_checksum": True}, "enable_kv_checksum"),
    ],
)
def test_refusals(fields, message):
    (own,) = get_device().connectors
    transfer = KVTransferConfig(**{"kv_connector": own, "kv_role": "kv_both"} | fields)
    config = SimpleNamespace(kv_transfer_config=transfer)
    with pytest.raises(ValueError, match=message):
        configure_connector(config, get_device())
