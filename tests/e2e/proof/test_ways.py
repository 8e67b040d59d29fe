"""The ways that the rest of the suite leaves out, with sampling, riding prefills and preemption.

`pytest tests/e2e --device npu-sim --ways WORK=WAY,...` runs the whole suite on others.
"""

from functools import partial

import pytest

from tests.helpers.configs import configure
from tests.helpers.drafts import assert_drafts_match, forced_acceptance, watch_drafts
from tests.helpers.engine import (
    BLOCK,
    DEVICE,
    drafted_by,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    prompts_of,
    stats_of,
    with_good_drafter,
)
from tests.helpers.models import block_heads
from tests.helpers.models.quantized import Source, mixed, modelslim
from tests.helpers.oracle import assert_sampled
from tests.helpers.steps import assert_acceptance_is_due
from tests.helpers.w8a8 import assert_matches, small_engine
from vllm_npu_spec.devices.ascend.ways import OFFERS
from vllm_npu_spec.tools import sim

pytestmark = pytest.mark.skipif("npu" not in DEVICE, reason="these are Ascend's ways")
slow = partial(pytest.param, marks=pytest.mark.slow)
K = 3
PLAINEST = ",".join(f"{name}={work.ways[0].name}" for name, work in OFFERS.items())


@pytest.mark.parametrize(
    ("family", "ways"),
    [
        ("llama", "attention=masked"),
        ("deepseek", "latent_attention=sparse,shared_experts=side_stream"),
        ("llama", "attention=rows,eager_attention=rows,lengths=wait"),
        slow("gemma3", "attention=masked"),
        slow("deepseek", "latent_attention=rows,lengths=wait,experts=grouped"),
        *(slow(x, PLAINEST, id=f"{x}-plainest") for x in ("mistral", "deepseek", "glm5")),
    ],
)
def test_tokens_and_acceptance(zoo, monkeypatch, family, ways):
    monkeypatch.setenv("NPU_SPEC_WAYS", ways)
    target, spec = with_good_drafter(zoo, family, K)
    prompts = prompts_of(BLOCK - 8, BLOCK - 6, 9, 2)
    params = [greedy(24, temperature=t, seed=1) for t in (0, 1.0, 0, 0.8)]
    few_blocks = dict(num_gpu_blocks_override=4, disable_hybrid_kv_cache_manager=True)
    with engine(target, spec, [2, 8], max_num_seqs=3, max_model_len=2 * BLOCK, **few_blocks) as llm:
        outputs = generate(llm, prompts[:3], params[:3]) + generate(llm, prompts[3:], params[3:])
        stats = stats_of(llm)
        (preemptions,) = (m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
        del llm.steps[:]
        generate(llm, prompts[2:], greedy(12))
        assert_acceptance_is_due(llm.steps, good_drafter_logits(zoo, family))
    for prompt, output, each in zip(prompts, outputs, params, strict=True):
        assert_sampled(target, prompt, output, each)
    pinned = dict(pin.split("=") for pin in ways.split(","))
    assert all(way == pinned.get(work, way) for work, way in stats["ways"].items())
    assert stats["replays"] == stats["decode_steps"] and stats["prefill_replays"] and preemptions


@pytest.mark.slow
def test_w8a8_on_torchs_own_operators(zoo, monkeypatch):
    monkeypatch.setenv("NPU_SPEC_WAYS", PLAINEST)
    target = modelslim(Source(zoo, *zoo.with_mtp("deepseek")), mixed)
    with small_engine(target, {"method": "mtp", "num_speculative_tokens": 2}) as llm:
        assert_matches(llm, target)


def test_a_block_drafter_never_sees_a_rejected_token_under_the_mask(zoo, monkeypatch):
    monkeypatch.setenv("NPU_SPEC_WAYS", "attention=masked")
    target = zoo.target("qwen3", num_hidden_layers=3)
    layers = dict(layer_types=(block_heads.SLIDING, block_heads.FULL), causal=(True, False))
    head = block_heads.z_lab(zoo, target, **layers)
    with engine(target, drafted_by(head, K, "dflash", **forced_acceptance(K)), [2]) as llm:
        histories = watch_drafts(llm, prompts_of(5, BLOCK - 9), greedy(40))
    assert_drafts_match(histories, partial(head.module.drafts, target.module), K)


@pytest.mark.skipif(DEVICE != "npu-sim", reason="only the rig counts updates")
def test_a_steady_step_under_the_mask_has_no_update(zoo, monkeypatch):
    """The text outgrows its headroom once."""
    monkeypatch.setenv("NPU_SPEC_WAYS", "attention=masked")
    target, (prompt,), params = zoo.target(), prompts_of(5), greedy(260)
    with engine(target, drafted_by(target, K), [1]) as llm:
        before = sim.stats()["task_updates"]
        assert_sampled(target, prompt, generate(llm, [prompt], params)[0], params)
        stats = stats_of(llm)
    assert stats["replays"] > 60
    assert sim.stats()["task_updates"] - before == sum(stats["tasks"].values())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        (
            "NPU_SPEC_WAYS",
            "atention=rows",
            "names the work 'atention', and this device has: linear",
        ),
        ("NPU_SPEC_WAYS", "attention=fast", "Give attention one of: torch, rows"),
        ("NPU_SPEC_PROOF_SECONDS", "-1", "must be a number of seconds"),
    ],
)
def test_a_bad_variable_is_named(zoo, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=message):
        configure(zoo.target())
