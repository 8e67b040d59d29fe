"""With default flags, start-up finds a faulty operator and serves the right tokens without it."""

import pytest

from tests.helpers.engine import (
    DEVICE,
    NO_LOOKUP,
    assert_greedy,
    engine,
    generate,
    good_drafter_logits,
    greedy,
    prompts_of,
    stats_of,
    with_good_drafter,
)
from tests.helpers.steps import assert_acceptance_is_due
from vllm_npu_spec.proof import choosing, store
from vllm_npu_spec.tools.check.command import stored_verdicts, verdict_rows

pytestmark = pytest.mark.skipif(DEVICE != "npu-sim", reason="the faults are planted in the rig")
slow = pytest.mark.slow
ATTENTION = "npu_fused_infer_attention_score_v2"
PROMPTS = prompts_of(5, 600)


@pytest.fixture(autouse=True)
def first_start(monkeypatch, tmp_path):
    monkeypatch.delenv("NPU_SPEC_WAYS")
    monkeypatch.delenv("NPU_SPEC_PROOF_SECONDS")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


def serve(zoo, family="llama", **options):
    """The ways of each rank."""
    target, spec = with_good_drafter(zoo, family, 3)
    with engine(target, spec, [2], max_model_len=700, **options) as llm:
        assert_greedy(target, PROMPTS, generate(llm, PROMPTS, greedy(12)))
        if hasattr(llm, "steps") and llm.steps:
            assert_acceptance_is_due(llm.steps, good_drafter_logits(zoo, family))
        assert stats_of(llm)["replays"] == stats_of(llm)["decode_steps"] > 0
        return [stats["ways"] for stats in llm.collective_rpc("graph_stats")]


def dropped():
    ((_, record),) = store.read_all()
    faults = record.faults.items()
    return {(work, way): why for work, ways in faults for way, why in ways.items() if why}


def test_each_faulty_way_is_dropped_alone_and_the_next_start_pays_nothing(
    zoo, monkeypatch, plugin_log
):
    monkeypatch.setenv("NPU_SIM_FAULT", f"npu_swiglu:crash,{ATTENTION}:short_mask")
    (ways,) = serve(zoo)
    faults = dropped()
    assert faults.keys() == {("swiglu", "npu"), ("attention", "masked")}
    assert "crashes" in faults["swiglu", "npu"] and "is wrong" in faults["attention", "masked"]
    assert (ways["swiglu"], ways["rope"]) == ("torch", "npu") and "rows" in ways["attention"]
    assert len({line for line in plugin_log.messages if "Dropped the way" in line}) == 2
    assert "crashes" in "\n".join(verdict_rows(*stored_verdicts()))

    monkeypatch.setattr(choosing, "Examiner", None)
    assert serve(zoo) == [ways]


@slow
def test_operators_that_hang_are_missing_or_are_wrong(zoo, monkeypatch):
    faults = f"npu_rms_norm:hang,npu_mrope:missing,npu_scatter_pa_kv_cache:wrong,{ATTENTION}:wrong"
    monkeypatch.setenv("NPU_SIM_FAULT", faults)
    monkeypatch.setenv("NPU_SPEC_PROOF_SECONDS", "30")
    (ways,) = serve(zoo)
    assert {work for work, way in ways.items() if way == "torch"} == {
        *("linear", "rms_norm", "rope", "write_kv", "attention", "eager_attention")
    }
    assert "hangs" in dropped()["rms_norm", "npu"] and "libopapi" in dropped()["rope", "npu"]


@slow
def test_a_fault_on_one_rank_moves_all(zoo, monkeypatch):
    monkeypatch.setenv("NPU_SIM_FAULT", "npu_interleave_rope:wrong@1")
    first, second = serve(zoo, "deepseek", tensor_parallel_size=2, **NO_LOOKUP)
    assert first == second and (first["latents"], first["route"]) == ("torch", "npu")
    assert [*dropped()] == [("latents", "npu")] and "rank 1" in dropped()["latents", "npu"]


@slow
def test_work_without_a_right_way_stops_the_start(zoo, monkeypatch):
    monkeypatch.setenv("NPU_SIM_FAULT", "npu_rms_norm:wrong")
    monkeypatch.setenv("NPU_SPEC_WAYS", "rms_norm=npu")
    with pytest.raises(ValueError, match="no right way to do the model's rms_norm: 'npu' is wrong"):
        serve(zoo)
