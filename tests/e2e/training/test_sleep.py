"""Asleep, a worker holds next to nothing. Awake again, it replays and drafts as before."""

import gc
from functools import partial

import pytest
import torch

from tests.helpers.drafts import assert_best_drafts, submit, watch_drafts
from tests.helpers.engine import (
    DEVICE,
    assert_greedy,
    default_engine,
    drafted_by,
    engine,
    generate,
    greedy,
    worker_of,
)
from tests.helpers.models import heads
from tests.helpers.models.quantized import Source, mixed, modelslim
from tests.helpers.training import (
    MTP,
    NGRAM,
    PROMPTS,
    assert_refuses,
    assert_serves,
    send,
    stored,
    two_targets,
)
from tests.helpers.w8a8 import assert_matches, small_engine
from vllm_npu_spec.loading.refill import named_weights


def tensor_bytes():
    """npu-sim's count of the card's memory. On the CPU, all tensors of this process."""
    gc.unfreeze()
    gc.collect()
    if DEVICE != "cpu":
        return (torch.npu if "npu" in DEVICE else torch.cuda).memory_allocated()
    storages = (
        x.untyped_storage() for x in live_tensors() if x.is_cpu and torch._C._has_storage(x)
    )
    return sum({x._cdata: x.nbytes() for x in storages}.values())


def live_tensors():
    return [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]


@pytest.mark.parametrize("level", [1, 2])
def test_asleep_it_holds_under_a_twentieth(zoo, level):
    """Weights and cache are of one size here, so keeping either would show."""
    target = zoo.target(intermediate_size=4096, num_hidden_layers=4)
    head, tensors = heads.speculators(zoo, target), stored(target)
    options = dict(enable_sleep_mode=True, kv_cache_memory_bytes=24 << 20)
    with engine(target, None, [1], enforce_eager=True) as llm:  # It sets up the device's own.
        generate(llm, PROMPTS)
    del llm
    before, _others = tensor_bytes(), live_tensors()  # Held, so that no other test's tensors go.
    with engine(target, drafted_by(head, 2, "eagle3"), [2], **options) as llm:
        generate(llm, PROMPTS)
        awake = tensor_bytes() - before
        llm.sleep(level)
        asleep = tensor_bytes() - before
        assert asleep < awake / 20
        llm.wake_up(["weights"])
        assert awake / 4 < tensor_bytes() - before < awake * 3 / 4
        if level == 2:
            send(llm, tensors)
        llm.wake_up(["kv_cache"])
        assert_serves(llm, target)
        drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
        assert_best_drafts(drafts, partial(head.module.drafts, target.module), 2)


def test_without_new_weights_it_refuses_until_they_come(zoo):
    target = zoo.target()
    preserved = dict(sleep_preserve_parameter_names=["*.embed_tokens.weight"])
    with engine(target, NGRAM, [2], **preserved) as llm:
        llm.sleep(2)
        with pytest.raises(ValueError, match="First call wake_up"):
            send(llm, stored(target))
        llm.llm_engine.engine_core.engine_core.resume_scheduler()
        assert_refuses(llm, "asleep")
        llm.wake_up()
        assert_refuses(llm, "The weights were dropped")
        llm.collective_rpc("reload_weights")
        assert_serves(llm, target)

        llm.sleep(2)
        llm.wake_up(["weights"])
        send(llm, {name: x for name, x in stored(target).items() if "embed_tokens" not in name})
        llm.wake_up(["kv_cache"])
        assert_serves(llm, target)


def test_a_hybrids_requests_go_on_after_a_sleep(zoo):
    target, _ = zoo.with_mtp("qwen3_5_moe")
    with engine(target, MTP, [2], async_scheduling=False) as llm:
        submit(llm, PROMPTS[1], greedy(16))
        for _ in range(4):
            llm.llm_engine.step()
        llm.sleep(1, mode="keep")
        assert not any(layer.state for layer in worker_of(llm).cache.layers.values())
        llm.wake_up()
        while llm.llm_engine.has_unfinished_requests():
            results = llm.llm_engine.step()
        tokens = list(results[0].outputs[0].token_ids)
        assert len(tokens) == 16
        assert_greedy(target, PROMPTS[1:], [tokens])
        assert_serves(llm, target)


def test_int8_weights_come_back_in_their_layout(zoo):
    target = modelslim(Source(zoo, zoo.target("deepseek")), mixed)
    with small_engine(target, NGRAM) as llm:

        def layouts():
            of = torch.ops.npu.get_npu_format if "npu" in DEVICE else torch.Tensor.stride
            return {name: of(x) for name, x in named_weights(worker_of(llm).get_model())}

        before = layouts()
        assert "npu" not in DEVICE or 29 in before.values()
        llm.sleep(1)
        llm.wake_up()
        assert layouts() == before
        assert_matches(llm, target)


@pytest.mark.slow
def test_twenty_cycles_under_default_flags(zoo):
    targets, held = two_targets(zoo, "qwen3"), []
    head = heads.original_eagle(zoo, targets[0], bias=False)
    few_graphs = dict(max_num_seqs=2, max_cudagraph_capture_size=6)  # Each wake captures them.
    spec = drafted_by(head, 2, "eagle")
    with default_engine(targets[0], spec, enable_sleep_mode=True, **few_graphs) as llm:
        for cycle in range(1, 21):
            target = targets[cycle % 2]
            llm.sleep(1 + cycle % 3 % 2)
            llm.wake_up(["weights"])
            send(llm, dict(target.module.named_parameters()))
            llm.wake_up(["kv_cache"])
            assert_serves(llm, target)
            held.append(tensor_bytes())
        drafts = watch_drafts(llm, PROMPTS[:1], greedy(8))
        assert_best_drafts(drafts, partial(head.module.drafts, target.module), 2, llm.exact)
    assert max(held[10:]) <= max(held[:10]) + (64 << 10)
