"""A block head, and Eagle3 on MiniMax-M2, at the published widths."""

import json

from benchmarks.dry_runs import LINES
from tests.helpers.dry_runs import MODELS, launches_of, run


def test_dflash_makes_15_drafts_in_one_pass():
    decode = run("--layers 5 --context 256", LINES["Qwen3-8B-DFlash"])["decode"]
    assert (decode["requests"], decode["tokens"]) == (16, 16 * 16)
    assert launches_of(decode, "npu_swiglu") == 5 + 5  # the target's layers, and the head's once
    assert decode["off_ai_cores"] == []


def test_minimax_m2_in_w8a8_with_eagle3():
    head = str(MODELS / "MiniMax-M2-eagle3")
    spec = {"method": "eagle3", "model": head, "num_speculative_tokens": 3}
    line = ["vllm", "serve", str(MODELS / "MiniMax-M2"), "--speculative-config", json.dumps(spec)]
    line += ["--quantization", "ascend", "--tensor-parallel-size", "4", "--enable-expert-parallel"]
    line += ["--max-num-seqs", "1", "--cudagraph-capture-sizes", "4"]
    report = run("--layers 3", line)
    assert launches_of(report["decode"], "npu_grouped_matmul_swiglu_quant_v2") == 3
    assert report["decode"]["off_ai_cores"] == report["prefill"]["off_ai_cores"] == []


def test_lookup_costs_the_same_under_any_limit():
    def cost(limit):
        line = [*LINES["Qwen3-8B"], "--max-model-len", limit, "--max-num-batched-tokens", "256"]
        decode = run("--layers 3 --context 8", line)["decode"]
        files = ("spec_decode/lookup.py", "ops/lookup.py", "ops/flat.py")
        rows = [row for row in decode["by_line"] if row["line"].startswith(files)]
        assert decode["off_ai_cores"] == []
        return sum(row["launches"] for row in rows), sum(row["bytes"] for row in rows)

    launches, moved = cost("256")
    assert (launches, moved) == cost("40960") and 100 < launches < 200
