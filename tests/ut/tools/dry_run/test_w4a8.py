"""The documented launch of Kimi-K2.5 in W4A8, at the published widths."""

import pytest

from tests.helpers.dry_runs import commands_in, launches_of, run
from tests.helpers.processes import ROOT
from vllm_npu_spec.tools.dry_run import checkpoint


def test_kimi_k25_keeps_its_experts_in_four_bits(monkeypatch):
    monkeypatch.chdir(ROOT)
    _, section = (ROOT / "docs" / "dry-run.md").read_text().split("## Kimi-K2.5 in W4A8")
    (words,) = commands_in(section, "vllm-npu-spec")
    few_graphs = ["--max-num-seqs", "1", "--cudagraph-capture-sizes", "4"]
    report = run("--layers 4", [*words[words.index("vllm") :], *few_graphs])
    memory, decode = report["memory"], report["decode"]
    assert report["ranks"] == 16 and checkpoint.FOUR_BITS in report["notes"]

    a_layer = 384 // 16 * 3 * 7168 * 2048 // 2  # The first layer is dense.
    assert memory["split"]["routed experts"] == pytest.approx(3 * a_layer, rel=0.01)
    assert memory["peaks"]["serving"] <= memory["allowed"]
    assert launches_of(decode, "npu_grouped_matmul_swiglu_quant_v2") == 0
    assert launches_of(decode, "npu_grouped_matmul") == 2 * 3
    assert decode["off_ai_cores"] == report["prefill"]["off_ai_cores"] == []
