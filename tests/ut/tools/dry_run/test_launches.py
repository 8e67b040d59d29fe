"""Whole launch lines at the published widths, cut in depth, and faults planted in them."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from benchmarks.dry_runs import LINES
from tests.helpers.dry_runs import MODELS, QWEN, commands_in, launches_of, run
from tests.helpers.processes import ROOT
from vllm_npu_spec.tools.dry_run import checkpoint
from vllm_npu_spec.tools.dry_run.options import UsageError
from vllm_npu_spec.tools.main import main
from vllm_npu_spec.tools.sim.errors import HostTensorError, LimitError, OutOfMemoryError

GIB = 1 << 30
RECURRENT = "npu_recurrent_gated_delta_rule"
DEPLOYMENT = (ROOT / "docs" / "deployment.md").read_text()


def documented_launches():
    """A line for each host, with a folder that holds only the config."""
    lines = commands_in(DEPLOYMENT, "vllm")
    return [["vllm", serve, str(MODELS / "DeepSeek-V3"), *flags] for serve, _, *flags in lines]


def test_qwen3_32b_with_eagle3_at_tp4(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    (words,) = commands_in((ROOT / "docs" / "dry-run.md").read_text(), "vllm-npu-spec")
    line = words[words.index("vllm") :]
    assert main(["dry-run", "--layers", "3", "--json", str(tmp_path / "out"), *line]) == 0
    assert "nothing ran on an NPU" in capsys.readouterr().out
    report = json.loads((tmp_path / "out").read_text())
    memory, decode = report["memory"], report["decode"]

    # Bytes on one of four ranks, in 16 bits. The head's fc is whole on each.
    qkv, rest = 5120 * (64 + 8 + 8) * 128 // 2, (64 * 128 * 5120 + 3 * 5120 * 25600) // 2
    vocabulary, fc = 151_936 * 5120 // 2, 3 * 5120 * 5120 * 2
    target, draft = 3 * (qkv + rest) + vocabulary, 2 * qkv + rest + 32_000 * 5120 // 2
    weights = target + vocabulary + fc + draft
    assert memory["split"]["other weights"] == pytest.approx(weights, rel=0.02)
    assert decode["floor"]["weights"] == target + fc + 3 * draft
    a_token = 2 * 2 * 128 * 2  # in one layer
    assert memory["split"]["KV cache"] == pytest.approx(memory["cache_tokens"] * 4 * a_token, 0.01)
    assert decode["floor"]["kv"] == pytest.approx(16 * 2048 * (3 + 3) * a_token, rel=0.02)
    assert memory["peaks"]["serving"] <= memory["allowed"] < memory["card"] == 64 * GIB

    assert (decode["requests"], decode["tokens"], decode["task_updates"]) == (16, 64, 3 + 3)
    assert decode["launches_a_layer"] == 16
    assert decode["collectives_a_layer"] == 2 and launches_of(decode, "npu_swiglu") == 3 + 3
    assert decode["sampler_passes"] == pytest.approx(0.5, abs=0.01)  # an argmax of 16-bit logits
    assert 1 < decode["bytes"] / sum(decode["floor"].values()) < 1.15
    assert report["prefill"]["task_updates"] == 0 < report["prefill"]["launches"]


def test_the_documented_deepseek_v3_launch():
    first, second = documented_launches()
    assert second[: len(first) - 1] == first[:-1] and "--headless" in second
    # Prompts of several chunks, so that MLA's prefill attends to its history.
    report = run("--layers 5 --batch 2 --context 13000 --temperature 0.6 --top-p 0.95", first)
    memory, decode = report["memory"], report["decode"]
    assert report["ranks"] == 16 and checkpoint.DERIVED in report["notes"]

    a_layer = memory["split"]["routed experts"] / 3  # two layers and the MTP module
    assert a_layer == pytest.approx(256 // 16 * 3 * 7168 * 2048, rel=0.01)
    assert memory["split"]["KV cache"] == pytest.approx(memory["cache_tokens"] * 6 * 576 * 2, 0.01)
    assert memory["peaks"]["serving"] <= memory["allowed"] == int(0.9 * 64 * GIB)
    assert launches_of(decode, "npu_quant_matmul") and decode["task_updates"] == 5 + 3
    assert decode["sampler_passes"] > 2
    assert launches_of(decode, "npu_kv_rmsnorm_rope_cache") == 5 + 3
    assert launches_of(decode, "npu_grouped_matmul_swiglu_quant_v2") == 2 + 3
    assert launches_of(decode, "npu_add_rms_norm_quant") == 4  # The first layer has no residual.


def test_mla_is_profiled_within_its_length_and_its_trial_cache():
    """Under context parallelism, the history that costs most is longer than the model."""
    more = ["--decode-context-parallel-size", "8", "--max-num-seqs", "2", "--enforce-eager"]
    report = run("--layers 1 --context 100", [*documented_launches()[1], *more])
    assert report["memory"]["cache_tokens"] % (8 * 128) == 0 and report["decode"]["requests"] == 2


@pytest.mark.parametrize(
    ("page", "model", "more", "operator", "calls", "updates"),
    [
        ("sparse", "GLM-5", [], "npu_sparse_flash_attention", 4 + 3, 0),
        ("hybrid", "Qwen3.5-27B", [], RECURRENT, 0, 1 + 3),  # Its state stays in float32.
        ("hybrid", "Qwen3.5-27B", ["--mamba-ssm-cache-dtype", "bfloat16"], RECURRENT, 2 * 3, 1 + 3),
    ],
)
def test_a_familys_documented_launch(page, model, more, operator, calls, updates):
    ((serve, _, *flags),) = commands_in((ROOT / "docs" / f"{page}.md").read_text(), "vllm")
    flags += more
    flags += ["--max-num-seqs", "2", "-cc", '{"decode_cudagraph_capture_request_sizes": [2]}']
    decode = run("--layers 4 --context 300", ["vllm", serve, str(MODELS / model), *flags])["decode"]
    assert (launches_of(decode, operator), decode["task_updates"]) == (calls, updates)
    assert not decode["off_ai_cores"]


def test_a_hybrid_models_recurrent_state_counts_as_request_state():
    line = ["vllm", "serve", str(MODELS / "Qwen3.5-27B"), "--max-num-seqs", "2", "--enforce-eager"]
    split = run("--layers 4 --context 10", line)["memory"]["split"]
    a_row = 3 * 48 * 128 * 128 * 4  # three recurrent layers, in float32
    assert split["request state"] >= 3 * a_row and "routed experts" not in split


def test_a_tower_costs_its_memory_and_leaves_the_text_models_kernels():
    line = ["vllm", "serve", str(MODELS / "Qwen3.5-27B"), "--max-num-seqs", "1", "--enforce-eager"]
    line += ["--max-model-len", "4096", "--limit-mm-per-prompt", '{"video": 0}']
    seeing, text = (
        run("--layers 4 --context 10", line + x) for x in ([], ["--language-model-only"])
    )
    tower = seeing["memory"]["split"]["other weights"] - text["memory"]["split"]["other weights"]
    assert tower == pytest.approx(2 * 461e6, rel=0.02)
    assert launches_of(seeing["decode"], "npu_mrope") == 1
    assert seeing["decode"]["launches"] <= text["decode"]["launches"] + 3  # the rotary offset


def test_gemma3s_windows_free_their_blocks():
    """Five layers of six have a window, and the text is 128 times as long."""
    names = "Gemma3-27B", "Gemma3-27B-whole"
    freed, whole = (run("--layers 6 --context 10", LINES[name])["memory"] for name in names)
    assert 4 < freed["cache_tokens"] / whole["cache_tokens"] < 6


SMALL = "--layers 1 --batch 1"
EAGER = [*QWEN, "--enforce-eager"]


def test_a_planted_host_tensor_is_caught(monkeypatch):
    from vllm_npu_spec.devices.ascend import kernels

    mask = kernels.causal_mask
    monkeypatch.setattr(kernels, "causal_mask", lambda device: mask("cpu"))
    with pytest.raises(HostTensorError, match=r"`atten_mask` is a host tensor.*ascend/attention"):
        run(SMALL, EAGER)


def test_a_planted_broken_limit_is_caught(monkeypatch):
    from vllm_npu_spec.devices.ascend import attention

    monkeypatch.setattr(attention, "MASK_SIZE", 1024)
    with pytest.raises(LimitError, match="needs the 2048 x 2048 mask"):
        run(SMALL, EAGER)


@pytest.mark.parametrize(
    ("card", "fix"), [("3", "2 times as many cards"), ("4", "Lower --max-model-len to about")]
)
def test_a_line_that_does_not_fit_gets_its_need_and_the_fix(capsys, card, fix):
    line = ["vllm", "serve", str(MODELS / "Qwen3-8B"), "--enforce-eager", "--max-num-seqs", "8"]
    assert main(["dry-run", "--card-gib", card, "--layers", "3", *line]) == 1
    assert re.match(
        f"The line does not fit. It needs at least 4.\\d GiB.*{fix}",
        capsys.readouterr().err.splitlines()[-1],
    )


def test_planted_memory_that_the_profile_misses_is_caught(monkeypatch):
    from vllm_npu_spec.worker import Worker

    def wasteful(worker, masks):
        torch.empty(16 * GIB, dtype=torch.int8, device=worker.device)

    monkeypatch.setattr(Worker, "sample_tokens", wasteful)
    with pytest.raises(OutOfMemoryError, match=r"needs 16\.00 GiB"):
        run(SMALL, EAGER)


def test_a_planted_operator_off_the_ai_cores_is_reported(monkeypatch):
    from vllm_npu_spec.devices.ascend.kernels import AscendKernels

    def rope(self, positions, query, key, *rest):
        torch.fmax(query, query), positions.sort()
        return query, key

    monkeypatch.setattr(AscendKernels, "rope", rope)
    rows = run("--layers 2 --batch 1", EAGER)["decode"]["off_ai_cores"]
    found = {row["operator"]: row["launches"] for row in rows if "layers/rope" in row["line"]}
    assert found == {"fmax": 2, "sort": 2}


@pytest.mark.parametrize(
    ("options", "line", "message"),
    [
        ("--batch 9", [*QWEN, "--max-num-seqs", "8"], "above the line's --max-num-seqs"),
        ("--context 50000", QWEN, "must be below --max-model-len"),
        ("", ["vllm", "serve", "/no/such/model"], "a local folder, or a name on the hub"),
        (
            "--layers 1 --batch 4 --context 400",
            [*EAGER, "--max-model-len", "1000", "--num-gpu-blocks-override", "10"],
            "Only 2 of 4 requests",
        ),
    ],
)
def test_options_that_do_not_fit_the_line_are_named(options, line, message):
    with pytest.raises(UsageError, match=message):
        run(options, line)


def test_a_real_description_is_used_and_its_mtp_module_follows_the_cut(tmp_path):
    name, source = "quant_model_description_w8a8.json", tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text('{"num_hidden_layers": 3}')
    kinds = {f"model.layers.{layer}.mlp.up_proj.weight": str(layer) for layer in range(4)}
    (source / name).write_text(json.dumps(kinds | {"version": "1.0.0"}))
    folder, notes = checkpoint.prepare_target(str(source), tmp_path / "cut", 1, modelslim=True)
    assert checkpoint.DERIVED not in notes and len(os.listdir(folder)) == 2
    assert json.loads(Path(folder, name).read_text()) == {
        "model.layers.0.mlp.up_proj.weight": "0",
        "model.layers.1.mlp.up_proj.weight": "3",
        "version": "1.0.0",
    }
