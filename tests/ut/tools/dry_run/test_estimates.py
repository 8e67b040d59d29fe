"""Estimates of a step, the ways that they pick, and the comparisons that rest on them."""

import json
import shlex

import pytest

from benchmarks.dry_runs import LINES, line
from tests.helpers.dry_runs import MODELS, launches_of, run
from vllm_npu_spec.tools.main import main

SHORT = "--layers 4 --context 256"
QUICK = ["--kv-cache-memory-bytes", str(1 << 30), "--max-model-len", "4096"]


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.delenv("NPU_SPEC_WAYS")
    monkeypatch.delenv("NPU_SPEC_PROOF_SECONDS")


def test_a_small_batch_takes_the_mask_and_its_estimate_adds_up():
    report = run(f"{SHORT} --acceptance 0.5", [*LINES["Qwen3-32B-TP8"], *QUICK])
    decode, estimate = report["decode"], report["decode"]["estimate"]["A3"]
    assert report["ways"]["attention"] == "masked"
    assert decode["mean_task_updates"] == pytest.approx((4 + 3) * 4 / 192, rel=0.15)
    for split in "by_part", "by_kind":
        assert sum(estimate[split].values()) == pytest.approx(estimate["device_ms"])
    matmuls = decode["floor"]["weights"] / 1.18e9 + launches_of(decode, "mm") * 0.004
    assert estimate["by_kind"]["matmuls"] == pytest.approx(matmuls, rel=0.05)
    assert estimate["token_ms"] == pytest.approx(estimate["step_ms"] / (1 + 0.5 + 0.25 + 0.125))


def test_a_planted_slow_way_is_not_picked(monkeypatch):
    monkeypatch.setenv("NPU_SIM_FAULT", "npu_swiglu:slow")
    report = run(SHORT, [*line("Qwen3-8B", 1), *QUICK])
    assert (report["ways"]["swiglu"], report["ways"]["rope"]) == ("torch", "npu")
    assert not launches_of(report["decode"], "npu_swiglu")


@pytest.mark.parametrize(("force", "way"), [(False, "wait"), (True, "ahead")])
def test_the_host_waits_where_slack_rows_cost_more(monkeypatch, force, way):
    """All 128 heads on one rank, where MLA is bound by arithmetic."""
    monkeypatch.setenv("NPU_SPEC_WAYS", "latent_attention=rows_direct")
    words = [*line("DeepSeek-V3", 64), *QUICK, "--max-num-batched-tokens", "512"]
    words += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 7}']
    words += ["--additional-config", json.dumps({"npu_spec": {"force_async": force}})]
    assert run("--layers 3 --context 8", words)["ways"]["lengths"] == way


def test_experts_travel_by_dispatch_and_shared_ones_overlap():
    report = run(f"{SHORT} --chip A3", [*LINES["DeepSeek-V3"], *QUICK])
    assert (report["ways"]["travel"], report["ways"]["shared_experts"]) == (
        "dispatch",
        "side_stream",
    )
    collectives = {row["operator"]: row["launches"] for row in report["decode"]["by_collective"]}
    assert collectives["npu_moe_distribute_dispatch_v2"] == 1 + 3


def test_layouts_come_fastest_first_with_a_line_to_paste(tmp_path, capsys):
    options = ["--cards", "2", "--card-gib", "4", "--json", str(tmp_path / "out")]
    model = str(MODELS / "Qwen3-8B")
    assert (
        main(
            [
                "dry-run",
                *SHORT.split(),
                *options,
                model,
                "--max-model-len",
                "4096",
                "--max-num-seqs",
                "16",
            ]
        )
        == 0
    )
    fits, misfit = json.loads((tmp_path / "out").read_text())["rows"]
    assert fits["flags"] == "--tensor-parallel-size 2" and "--data-parallel" in misfit["flags"]
    assert "misfit" in misfit and capsys.readouterr().out.endswith(fits["line"] + "\n")
    assert shlex.split(fits["line"])[:3] == ["vllm", "serve", model]


@pytest.mark.slow
def test_a_hub_name_a_reasoning_parser_and_a_connector_with_several_k(capsys):
    words = ["vllm", "serve", "HuggingFaceTB/SmolLM2-360M-Instruct", *QUICK]
    words += ["--speculative-config", '{"method": "ngram"}', "--reasoning-parser", "qwen3"]
    words += [
        "--kv-transfer-config",
        '{"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"}',
    ]
    assert main(["dry-run", *SHORT.split(), "--k", "1,4", "--acceptance", "0.9", *words]) == 0
    text = capsys.readouterr().out
    assert text.index("K=4") < text.index("K=1") and '"num_speculative_tokens": 4' in text
