"""The settings of a launch line that was written for vllm-ascend."""

import os

import pytest

from tests.helpers.configs import configure
from tests.helpers.engine import (
    DEVICE,
    assert_greedy,
    drafted_by,
    engine,
    generate,
    greedy,
    prompts_of,
    stats_of,
)
from tests.helpers.processes import ROOT
from vllm_npu_spec.adapter import vllm_ascend
from vllm_npu_spec.decisions import Decisions

on_ascend = pytest.mark.skipif("npu" not in DEVICE, reason="only Ascend has it")


def test_one_line_says_what_becomes_of_each(zoo, monkeypatch, plugin_log, vllm_log):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_MLAPO", "1")
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FUSED_MC2", "0")
    given = {"enable_cpu_binding": "true", "weight_nz_mode": 1, "enable_dsa_cp": True, "mine": 1}
    configure(zoo.target(), additional_config=given, fail_on_environ_validation=True)
    assert (
        "follows: enable_cpu_binding; does the like of, unasked: weight_nz_mode; "
        "lacks: VLLM_ASCEND_ENABLE_MLAPO, enable_dsa_cp; does not know, and ignores: mine."
    ) in plugin_log.text
    assert "Unknown vLLM" not in vllm_log.text


def test_the_docs_list_each():
    page = (ROOT / "docs/from-vllm-ascend.md").read_text(encoding="utf-8")
    names = *vllm_ascend.FOLLOWED, *vllm_ascend.DONE_ANYWAY, *vllm_ascend.LACKED
    assert [name for name in names if f"`{name}`" not in page] == []


def test_a_switch_that_is_neither_on_nor_off(zoo):
    with pytest.raises(ValueError, match="enable_cpu_binding must be true or false"):
        configure(zoo.target(), additional_config={"enable_cpu_binding": "cores"})


@on_ascend
@pytest.mark.parametrize(("is_on", "way"), [(True, "side_stream"), (False, "inline")])
def test_binding_and_overlap(zoo, monkeypatch, is_on, way):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for name in ("CPU_AFFINITY_CONF", "NPU_SPEC_WAYS"):
        os.environ.pop(name, None)
    given = dict.fromkeys((vllm_ascend.BINDING, vllm_ascend.OVERLAP), is_on)
    with engine(zoo.target("glm4_moe"), batch_sizes=[1], additional_config=given) as llm:
        assert stats_of(llm)["ways"]["shared_experts"] == way
    assert os.environ.get("CPU_AFFINITY_CONF") == ("1" if is_on else None)


@on_ascend
def test_async_scheduling_stays_on_where_attention_needs_exact_lengths(zoo):
    target, prompts = zoo.target("deepseek_v2"), prompts_of(3, 140, 9)
    spec = drafted_by(zoo.noisy("deepseek_v2"), 9)
    with engine(target, spec, [3], async_scheduling=True, max_num_batched_tokens=64) as llm:
        config = llm.llm_engine.vllm_config
        assert config.scheduler_config.async_scheduling and Decisions.of(config).waits
        assert_greedy(target, prompts, generate(llm, prompts, greedy(20)))
        assert len({step.accepted for step in llm.steps}) > 2
