"""Each test shows a gap in vLLM that the adapter fills. Once one fails, delete its workaround.

`tests/ut/test_layout.py` lists the private members that these workarounds use.
"""

import inspect
from dataclasses import fields
from pkgutil import resolve_name

import pytest
from vllm.config import SchedulerConfig
from vllm.platforms.interface import Platform
from vllm.sampling_params import BeamSearchParams
from vllm.v1.request import StreamingUpdate

from tests.helpers.engine import DEVICE, engine, prompts_of, run, worker_of
from tests.helpers.sessions import Client
from vllm_npu_spec.adapter import configure

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the same on every device")
CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
MOONCAKE = f"{CONNECTORS}.mooncake.mooncake_connector"


@pytest.fixture(scope="module")
def on_vllms_scheduler(zoo):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(configure, "configure_scheduler", lambda config: None)
        with engine(zoo.target(), enforce_eager=True) as llm:
            yield llm


def test_new_weights_py_a_reload_leaves_the_prefix_cache(on_vllms_scheduler):
    llm, prompts = on_vllms_scheduler, prompts_of(100)
    run(llm, prompts)
    llm.collective_rpc("reload_weights")
    assert run(llm, prompts)[0].num_cached_tokens


def test_sessions_py_a_paused_session_keeps_its_row_and_its_blocks(on_vllms_scheduler):
    client = Client(on_vllms_scheduler)
    client.send("paused", prompts_of(5)[0])
    client.run()
    client.send("other", prompts_of(5)[0], resumable=False)
    client.run()
    assert "paused" in worker_of(client.llm).runner.requests
    with pytest.raises(RuntimeError, match="Failed to reset"):
        client.scheduler.reset_prefix_cache(reset_running_requests=True)
    client.close()


def test_sessions_py_a_later_input_loses_its_grammar():
    assert not [field for field in fields(StreamingUpdate) if "structured" in field.name]


def test_callers_py_a_hook_is_not_told_its_engine_or_the_flags_given():
    hook = inspect.signature(Platform.validate_request)
    assert list(hook.parameters) == ["processed_inputs", "params"]
    assert [f.name for f in fields(SchedulerConfig) if "max_num_seqs" in f.name] == ["max_num_seqs"]


def test_middleware_py_beam_search_drops_options():
    assert not {"logit_bias", "stop", "repetition_penalty"} & set(
        BeamSearchParams.__struct_fields__
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "present", "absent"),
    [
        ("startup.py", "vllm.v1.engine.utils:wait_for_engine_startup", "See root cause above", ""),
        ("shutdown.py", "vllm.entrypoints.anthropic.serving", "finish_reason", '"abort"'),
        ("shutdown.py", "vllm.entrypoints.serve.instrumentator.health", "/health", "draining"),
        ("metrics.py", "vllm.v1.metrics.loggers:StatLoggerManager", "if client_count > 1", ""),
        (
            "nixl.py",
            f"{CONNECTORS}.nixl.pull_worker:NixlPullConnectorWorker._ensure_handshake",
            "_handshake_futures.get(engine_id)",
            "",
        ),
        ("nixl.py", f"{CONNECTORS}.nixl.base_scheduler", "encoded_data[(", "KeyError"),
        (
            "snapshots.py",
            "vllm.v1.core.single_type_kv_cache_manager",
            "keep_decode_resume_state",
            "",
        ),
        ("resharding.py", f"{MOONCAKE}:_compute_sender_transfer_plan", "* bytes_per_head", ""),
        ("verified.py", f"{CONNECTORS}.nixl.metadata", "remote_block_ids", "block_hash"),
        ("mooncake_worker.py", MOONCAKE, 'MooncakeBootstrapServer("0.0.0.0"', ""),
        (
            "mooncake_worker.py",
            MOONCAKE,
            "next(iter(pull_metas.values())).remote_bootstrap_addr",
            "",
        ),
        ("mooncake.py", MOONCAKE, "status != RequestStatus.FINISHED_LENGTH_CAPPED", ""),
        (
            "mooncake_worker.py",
            f"{MOONCAKE}:MooncakeConnectorWorker._memory_regions",
            "zip",
            "align",
        ),
        (
            "mooncake_worker.py",
            f"{MOONCAKE}:MooncakeConnectorWorker._on_transfer_dropped",
            "Hook",
            "_expired_transfer_ids",
        ),
    ],
)
def test_vllms_source_still_has_the_gap(ours, theirs, present, absent):
    """These would each take a fleet of servers to show."""
    source = inspect.getsource(resolve_name(theirs))
    assert present in source and not (absent and absent in source), f"Is {ours} still needed?"
