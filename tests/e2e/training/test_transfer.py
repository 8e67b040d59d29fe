"""vLLM's update API, from its own clients and the plugin's senders."""

import json
from functools import partial

import httpx
import openai
import pytest
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient, LLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.inproc_engine import InprocTrainerInitInfo

from tests.helpers.data_parallel import DP, EP, complete, flags_for
from tests.helpers.drafts import assert_best_drafts, watch_drafts
from tests.helpers.engine import assert_greedy, drafted_by, engine, greedy
from tests.helpers.models import heads
from tests.helpers.models.targets import randomise
from tests.helpers.server import free_port, serve
from tests.helpers.training import (
    NGRAM,
    PROMPTS,
    assert_refuses,
    assert_serves,
    stored,
    two_targets,
)
from vllm_npu_spec.training.transports import GlooInit, SharedMemoryInit


def sender(backend, client, module, folder, workers=1):
    small = dict(rank=0, bucket_bytes=200_000)
    init = {
        "gloo": partial(GlooInit, "127.0.0.1", free_port(), 1 + workers, **small),
        "shm": partial(SharedMemoryInit, str(folder), **small),
        "inproc": partial(InprocTrainerInitInfo, rank=0),
    }[backend]()
    return WeightTransferTrainerFactory.trainer_init(
        init, client=client, source=ModuleSource(module)
    )


@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_checksums_show_a_whole_update(zoo, tmp_path, backend):
    old, new = two_targets(zoo, "qwen3_moe")
    with engine(old, NGRAM, [2], weight_transfer_config={"backend": backend}) as llm:
        checksums = partial(llm.collective_rpc, "compute_weight_checksums")
        first, trainer = (
            checksums(),
            sender(backend, LLMWeightSyncClient(llm), new.module, tmp_path),
        )
        trainer.send_weights()
        assert_serves(llm, new)
        (second,) = checksums()
        assert not second.items() & first[0].items()
        llm.collective_rpc("reset_weights")
        assert checksums() != [second]
        assert_refuses(llm, "dropped")
        trainer.send_weights()
        assert checksums() == [second] and not list(tmp_path.iterdir())
        assert_serves(llm, new)


def test_an_open_update_is_not_seen_and_a_failed_one_stops_all(zoo, tmp_path):
    old, new = (zoo.target(seed=seed, num_hidden_layers=4) for seed in (0, 1))
    head = heads.speculators(zoo, old)
    options = dict(weight_transfer_config={"backend": "inproc"})
    with engine(old, drafted_by(head, 2, "eagle3"), [2], **options) as llm:
        client, tensors = LLMWeightSyncClient(llm), list(stored(new).items())
        trainer = sender("inproc", client, new.module, tmp_path)
        client.start_weight_update()
        client.update_weights({"weights": tensors[:9]})
        llm.reset_prefix_cache()
        assert_serves(llm, old)
        with pytest.raises(ValueError):
            client.update_weights({"weights": [(tensors[9][0], tensors[9][1][:3, None])]})
        with pytest.raises(ValueError, match="No update is open"):
            client.finish_weight_update()
        assert_refuses(llm, "A weight update failed")
        trainer.send_weights()
        assert_serves(llm, new)

        fc = randomise(head.module.fc, seed=4)
        llm.collective_rpc("start_draft_weight_update")
        client.update_weights({"weights": [("fc.weight", fc.weight)]})
        client.finish_weight_update()
        drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
        assert_best_drafts(drafts, partial(head.module.drafts, new.module), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "ranks"),
    [("gloo", ["--tensor-parallel-size", 2, *EP]), ("shm", [*DP, *EP])],
    ids=["tensor", "data"],
)
def test_a_server_of_two_ranks(zoo, tmp_path, backend, ranks):
    old, new = two_targets(zoo, "deepseek")
    transfer = "--weight-transfer-config", json.dumps({"backend": backend})
    flags = *flags_for(old, NGRAM), *ranks, *transfer, "--enable-sleep-mode"
    with serve(tmp_path, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:

        def post(path, **body):
            return httpx.post(server.url + path, json=body, timeout=300).raise_for_status()

        def assert_answers(target):
            # In turn, as a decode beside another rank's long prefill is eager too.
            ranked = zip(PROMPTS, (0, 1) if backend == "shm" else (None, None), strict=True)
            replies = [complete(server, prompt, 8, rank) for prompt, rank in ranked]
            assert_greedy(target, PROMPTS, [reply.choices[0].token_ids for reply in replies])

        assert_answers(old)
        trainer = sender(backend, HTTPVLLMWeightSyncClient(server.url), new.module, tmp_path, 2)
        trainer.source = ModuleSource(with_buffers(new.module))
        trainer.send_weights()
        assert_answers(new)
        baseline = post("/weight_checker", action="checksum").json()["checksums"]
        post("/sleep?level=2")
        post("/wake_up")
        with pytest.raises(openai.APIStatusError, match="The weights were dropped") as refusal:
            assert_answers(new)
        assert refusal.value.status_code == 503
        trainer.send_weights()
        assert_answers(new)
        post("/sleep?level=1")
        post("/wake_up?tags=weights")
        post("/wake_up?tags=kv_cache")
        assert post("/weight_checker", action="compare", baseline=baseline).json()["match"]
        assert_answers(new)
        for stats in post("/collective_rpc", method="graph_stats").json()["results"]:
            assert stats["replays"] == stats["decode_steps"] > 0


def with_buffers(module):
    """transformers keeps a router's bias as a buffer, and the two targets differ in it."""

    class Whole:
        def named_parameters(self):
            return module.state_dict().items()

    return Whole()
