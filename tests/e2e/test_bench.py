"""The bench on real engines. Counts are checked here, and speeds never."""

import json

import pytest

from tests.e2e.engine import DEVICE, DTYPE, drafted_by, prompts_of
from vllm_npu_spec.cli.bench.engine import time_engine
from vllm_npu_spec.cli.bench.peers import time_transformers
from vllm_npu_spec.cli.bench.workload import Workload
from vllm_npu_spec.cli.main import main

ENGINE = {"dtype": DTYPE, "kv_cache_memory_bytes": 16 << 20, "max_num_batched_tokens": 256}
pytestmark = pytest.mark.skipif(DEVICE == "npu-sim", reason="npu-sim is no evidence of speed")


def test_the_command_times_a_shape_and_writes_its_files(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # or the command would leave its own
    options = "--shape tiny --ways replay --synthetic 3 --batch-sizes 2 --contexts 20 --tokens 13"
    more = ["--rounds", "1", "--engine-args", json.dumps(ENGINE), "--output", f"{tmp_path}/out"]
    assert main(["bench", *options.split(), *more]) == 0

    summary = json.loads((tmp_path / "out.json").read_text())
    (row,) = summary["rows"]
    assert (row["tokens"], row["tokens_per_step"], row["acceptance"]) == (24, 3, [1, 1, 0])
    assert 0 < row["host_ms"] < row["step_ms"]

    layer, kv = 128 * (256 + 128 + 3 * 256), 2 * 64
    head = layer + 128 * 256 + 128 * 256  # with a doubled input, and its own vocabulary
    weights = 8 * layer + 128 * 1024 + 3 * head + 3 * 128 * 128
    mean_length = 20 + 1 + (3 + 6 + 9 + 12) / 4
    floor = (weights + 2 * mean_length * (8 + 3) * kv) * (4 if DTYPE == "float32" else 2)
    assert row["floor_ms"] == pytest.approx(1e3 * floor / summary["bandwidth"])
    assert "SYNTHETIC: dummy weights, set acceptance" in capsys.readouterr().out
    assert "SYNTHETIC" in (tmp_path / "out.svg").read_text()


def test_the_engine_and_transformers_count_the_same_tokens(zoo):
    target = zoo.target()
    prompts = {9: prompts_of(9, 9)}
    work = Workload(target.path, drafted_by(target, 3), ENGINE, prompts, [1], 2, 9, 0.0, 1)
    (ours,) = time_engine(work, "plain")
    plain, assisted = time_transformers(work, DTYPE)
    assert ours.samples[0].steps == ours.samples[0].tokens == plain.samples[0].tokens == 2 * 8
    assert assisted.way == "transformers-assisted"
