"""The documented launch of Kimi-K2.5 in W4A8, at the published widths."""

import pytest

from benchmarks.dry_runs import LINES
from tests.helpers.dry_runs import launches_of, run
from vllm_npu_spec.tools.dry_run import checkpoint


def test_kimi_k25_keeps_its_experts_in_four_bits():
    report = run("--layers 4 --context 256", LINES["Kimi-K2.5"])
    memory, decode = report["memory"], report["decode"]
    assert report["ranks"] == 16 and checkpoint.FOUR_BITS in report["notes"]

    a_layer = 384 // 16 * 3 * 7168 * 2048 // 2  # The first layer is dense.
    assert memory["split"]["routed experts"] == pytest.approx(3 * a_layer, rel=0.01)
    assert memory["peaks"]["serving"] <= memory["allowed"]
    assert launches_of(decode, "npu_grouped_matmul_swiglu_quant_v2") == 0
    assert launches_of(decode, "npu_grouped_matmul") == 2 * 3
    assert decode["off_ai_cores"] == report["prefill"]["off_ai_cores"] == []
