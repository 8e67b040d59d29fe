"""The bench on real engines. Counts are checked here, and speeds never."""

import json
from contextlib import closing

import pytest

from tests.helpers.engine import DEVICE, DTYPE, drafted_by, prompts_of
from vllm_npu_spec.tools.bench.engine import Engine
from vllm_npu_spec.tools.bench.peers import Transformers
from vllm_npu_spec.tools.bench.workload import BenchError, Workload
from vllm_npu_spec.tools.main import main

ENGINE = {"dtype": DTYPE, "max_num_batched_tokens": 256}
not_simulated = pytest.mark.skipif(DEVICE == "npu-sim", reason="npu-sim is no evidence of speed")
slow_if_simulated = pytest.mark.slow if DEVICE == "npu-sim" else lambda test: test


@not_simulated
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


@not_simulated
def test_the_engine_and_transformers_count_the_same_tokens(zoo):
    target, prompts = zoo.target(), prompts_of(9, 9)
    work = Workload(target.path, drafted_by(target, 3), ENGINE, {9: prompts}, [2], 1, 9, 0.0, 1)
    with closing(Engine(work, "plain")) as engine:
        ours = engine.decode(prompts, 9)
    assert 2 * ours.steps == ours.tokens == 2 * 8
    assert len(ours.first_token_seconds) == 2
    assert Transformers(work, DTYPE, assisted=False).decode(prompts, 9).tokens == 2 * 8
    assert 0 < Transformers(work, DTYPE, assisted=True).decode(prompts[:1], 9).tokens < 8


def test_a_prompt_that_the_model_cannot_take_is_named(zoo):
    work = Workload(zoo.target().path, None, {}, {9: prompts_of(9, 2000)}, [1], 1, 9, 0.0, 1)
    with pytest.raises(BenchError, match=r"longest prompt has 2000 tokens.*shorter --prompts"):
        Engine(work, "plain")


@slow_if_simulated
def test_more_arrivals_than_run_at_once_are_all_answered_with_the_swept_k(zoo):
    target, prompts = zoo.target(), prompts_of(9, 40, 5, 9, 9)
    spec = drafted_by(target, 3, rejection_sample_method="synthetic", synthetic_acceptance_length=4)
    work = Workload(target.path, spec, ENGINE, {9: prompts}, [2], 1, 12, 0.0, 1, (200.0,))
    with closing(Engine(work, "replay", 2)) as engine:
        sample = engine.take_turn(work.cases()[0], prompts)
    assert (sample.tokens, len(sample.first_token_seconds)) == (5 * 12, 5)
    assert sample.step_yields == [3] * 5 * 3
    assert 0 < sample.replays <= sample.steps


@not_simulated
@pytest.mark.slow
def test_a_sweep_takes_turns_with_plain_and_ends_with_a_verdict(zoo, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    target = zoo.target()
    (tmp_path / "prompts.txt").write_text("one two three\nfour five\n")
    options = f"--k 1 3 --rounds 3 --tokens 9 --prompts {tmp_path}/prompts.txt"
    more = ["--speculative-config", json.dumps(drafted_by(target, 2))]
    more += ["--engine-args", json.dumps(ENGINE), "--output", f"{tmp_path}/out"]
    assert main(["bench", target.path, *options.split(), *more]) == 0

    summary = json.loads((tmp_path / "out.json").read_text())
    plain, *swept = summary["rows"]
    assert [row["label"] for row in swept] == ["replay K=1", "replay K=3"]
    assert all(row["took_turns"] and row["speedup_range"] for row in swept)
    assert plain["tokens_per_step"] < swept[0]["tokens_per_step"] < swept[1]["tokens_per_step"]
    (verdict,) = summary["verdicts"]
    assert verdict["speculate"] is not None
    assert f"Verdict: {verdict['text']}" in capsys.readouterr().out
