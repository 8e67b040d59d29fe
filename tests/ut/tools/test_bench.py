"""The bench's arithmetic, its turns, its verdict, its inputs, and what it refuses."""

import json
import random
import shlex
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from vllm_npu_spec.tools.bench import plot, process, report, turns, verdict
from vllm_npu_spec.tools.bench.engine import engine_options
from vllm_npu_spec.tools.bench.noise import _student_t, speedup_range
from vllm_npu_spec.tools.bench.peers import Server, Stopwatch
from vllm_npu_spec.tools.bench.workload import BenchError, Case, Run, Sample, Workload
from vllm_npu_spec.tools.main import main

SPEC = {"method": "eagle3", "rejection_sample_method": "synthetic"}
WORK = Workload("model", SPEC, {}, {3: [[1, 2, 3], [4, 5, 6]]}, [2], 1, 10, 0.0, 1)
REAL = Workload("model", {"model": "it's a head"}, {}, {None: [[1], [2]] * 16}, [1], 4, 10, 0.0, 1)
FACTS = {"device": "a chip", "used_bytes": 1, "weight_bytes": 900, "kv_bytes_a_token": 2}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # or the command would leave its own
    monkeypatch.setattr(turns, "LOAD_SECONDS", 0)


def at_speeds(*speeds):
    return [Sample(100 / speed, 100, [0.1]) for speed in speeds]


@pytest.fixture
def summary():
    def sample(seconds, yields):
        return Sample(seconds, sum(yields), [seconds / 10], 2, 0, 100, 0.002, 0.1, yields)

    case, plain = Case(2, 3), [sample(0.5, [1] * 4)] * 3
    repeats = [sample(seconds, [3, 1, 2, 2]) for seconds in (8, 0.5, 0.1)]
    runs = [
        Run("plain", None, case, plain, FACTS | {"k": 0, "bandwidth": 10_000}),
        Run("replay", None, case, repeats, FACTS | {"k": 2, "bandwidth": 7_000}, plain),
        Run("a <peer>", None, case, [Sample(1, 4, [0.25])] * 3, {}, plain),
    ]
    return {"model": "model", **report.summarise(WORK, runs)}


def test_figures_come_from_the_median_repeat_and_the_best_bandwidth(summary):
    expected = {
        "tokens_per_second": 16,
        "speedup": 2,
        "ttft_ms": 50,
        "ms_per_token": 125,
        "tokens_per_step": 2,
        "step_ms": 250,
        "host_ms": 1,
        "floor_ms": 100,
        "floor_share": 0.4,
    }
    row = summary["rows"][1]
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert (row["acceptance"], row["spread"]) == ([0.75, 0.25], [1, 80])


def test_the_table_and_the_plot_show_spread_noise_and_the_synthetic_label(summary):
    _, _, replay, peer = (line.split() for line in report.table(summary).splitlines())
    assert (replay[3:6], replay[7]) == (["16.00", "1.0-80.0", "2.00"], "?")
    assert peer[-6:] == ["4.00", "4.0-4.0", "0.50", "0.50-0.50", "250", "500.00"]
    plot.save(summary, Path("plot.svg"))
    texts = "|".join(ElementTree.parse("plot.svg").getroot().itertext())
    assert all(text in texts for text in ("SYNTHETIC: set acceptance", "a <peer>", ") ?"))
    (axes,) = plot.plot(summary).axes
    assert [bar.get_width() for bar in axes.patches] == [8, 16, 4]
    assert (list(axes.lines[1].get_xdata()), axes.get_xlim()[0]) == ([1, 80], 0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [r"$\a_$ <b> & $x$", "通义千问", "caf\udce9"])
def test_a_models_name_stays_text_in_the_plot(summary, name):
    plot.save(summary | {"model": name}, Path("plot.svg"))
    texts = ElementTree.parse("plot.svg").getroot().itertext()
    assert name.replace("\udce9", "?") + ": tokens a second" in texts


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(2, 4.303), (7, 2.365), (30, 2.042), (1000, 1.962)]
)
def test_students_t_is_as_in_the_tables(freedom, tabled):
    assert _student_t(freedom) == pytest.approx(tabled, abs=1e-3)


def test_arrivals_count_from_each_requests_arrival():
    turn = Sample(5, 22, [0.25, 0.75], steps=10, replays=9, step_yields=[2, 2, 3, 1])
    run = Run("replay", None, Case(8, 3, 2.0), [turn], FACTS | {"k": 2})
    (row,) = report.summarise(WORK, [run])["rows"]
    keys = ("tokens_per_second", "ttft_ms", "ttft_p95_ms", "ms_per_token", "replay_share")
    assert [row[key] for key in keys] == pytest.approx([4.4, 500, 750, 200, 0.9])


@pytest.mark.parametrize("count", [3, 8, 20])
def test_the_range_holds_the_true_ratio_19_times_in_20(count):
    rng, hits = random.Random(0), 0
    for _ in range(600):
        drift = [rng.lognormvariate(0, 0.2) for _ in range(count)]
        ours, theirs = (
            at_speeds(*(ratio * speed * rng.lognormvariate(0, 0.15) for speed in drift))
            for ratio in (1.3, 1)
        )
        low, high = speedup_range(ours, theirs)
        hits += low <= 1.3 <= high
    assert 0.92 < hits / 600 < 0.98


def test_drift_that_hits_both_ways_cancels_and_two_turns_give_no_range():
    assert speedup_range(at_speeds(3, 30, 9), at_speeds(2, 20, 6)) == pytest.approx((1.5, 1.5))
    assert speedup_range(at_speeds(3, 3), at_speeds(2, 2)) is None


def judged(gains, work=REAL, plain=(10, 10, 10, 10), **more):
    """`gains` maps (batch, way, K) to that way's speed in each turn."""
    baseline = at_speeds(*plain)
    runs = [Run("plain", None, Case(batch, None), baseline) for batch in {b for b, _, _ in gains}]
    for (batch, way, k), speeds in gains.items():
        samples = [replace(turn, step_yields=[2]) for turn in at_speeds(*speeds)]
        runs.append(Run(way, k, Case(batch, None), samples, FACTS | {"k": k}, baseline, **more))
    summary = report.summarise(work, runs)
    return summary, verdict.verdicts(work, summary)


def test_repeats_of_the_same_prompts_do_not_narrow_the_range():
    def bounds(repeats):
        gains = {(1, "replay", 2): [9, 11, 13, 15] * repeats}
        summary, _ = judged(gains, replace(REAL, repeats=repeats), [10] * 4 * repeats)
        return summary["rows"][1]["speedup_range"]

    assert bounds(1)[0] < 1 and bounds(5) == pytest.approx(bounds(1))


def test_prompts_that_run_out_get_a_warning():
    (warning,) = judged({(16, "replay", 2): [15] * 4})[0]["warnings"]
    assert "Give more --prompts" in warning


def test_the_models_own_length_gets_the_usual_cache():
    work = replace(WORK, engine_args={"max_model_len": None})
    assert "num_gpu_blocks_override" not in engine_options(work, "plain", None, 32)


def test_the_verdict_is_the_setting_that_wins_at_every_batch_size_ready_to_paste():
    gains = {(1, "replay", 2): [15] * 4, (1, "replay", 5): [30] * 4, (1, "eager", 1): [90] * 4}
    gains |= {(8, "replay", 2): [12] * 4, (8, "replay", 5): [9] * 4, (8, "eager", 1): [90] * 4}
    summary, (only,) = judged(gains)
    flag, value = shlex.split(only["flags"])
    assert flag == "--speculative-config"
    assert json.loads(value) == {"model": "it's a head", "num_speculative_tokens": 2}
    assert (only["cases"], summary["warnings"]) == (["batch 1", "batch 8"], [])


def test_batch_sizes_that_disagree_get_a_verdict_each():
    _, (small, large) = judged({(1, "adaptive", 3): [15] * 4, (8, "adaptive", 3): [8] * 4})
    assert json.loads(shlex.split(small["flags"])[3]) == {"npu_spec": {"adaptive": True}}
    assert (large["speculate"], large["flags"]) == (False, "")
    assert "do not speculate at batch 8: it is slower" in large["text"]


def test_a_threefold_gain_that_comes_from_one_stall_is_not_believed():
    summary, (only,) = judged({(1, "replay", 3): [10] * 4}, plain=(10, 1.1, 10, 10), other_load=0.9)
    assert summary["rows"][1]["speedup"] > 3
    assert (summary["rows"][1]["within_noise"], only["speculate"]) == (True, False)
    noise, busy, unsteady = summary["warnings"]
    assert ("cannot be told" in noise, "90%" in busy, "9.1-fold" in unsteady) == (True,) * 3


def test_set_acceptance_gives_a_break_even_point_and_no_verdict():
    _, (only,) = judged({(1, "replay", 3): [16] * 4}, replace(REAL, spec=SPEC))
    assert (only["speculate"], only["flags"]) == (None, "")
    assert "1.25 tokens a step at K=3" in only["text"]


class Card:
    """Holds so many engines, and notes the turns that they take."""

    def __init__(self, room):
        self.room, self.engines, self.log = room, set(), []

    def run(self, names, error=process.Crashed):
        card = self

        class Engine(process.Subprocess):
            def __init__(self, name):
                self.name = name

            def prepare(self, cases):
                if len(card.engines) == card.room:
                    raise error("out of memory")
                card.engines.add(self)
                return {case: {} for case in cases}

            def take_turn(self, case, prompts):
                card.log.append(f"{self.name}{prompts[0][0]}")
                return Sample(1, 1, [1])

            def close(self):
                card.engines.discard(self)

        work = replace(REAL, rounds=2)
        entries = [turns.Entry(n, None, work.cases(), lambda _, n=n: Engine(n)) for n in names]
        return work, [run for runs in turns.Turns(work, entries).run() for run in runs]


@pytest.mark.parametrize(
    ("room", "order"),
    [(3, "a1 b1 c1 b2 c2 a2"), (2, "a1 b1 b2 a2 a1 c1 c2 a2"), (1, "a1 a2 b1 b2 c1 c2")],
)
def test_ways_take_turns_with_the_baseline_as_far_as_memory_allows(room, order, monkeypatch):
    monkeypatch.setattr(turns, "host_has_room", lambda loaded: True)
    card = Card(room)
    work, runs = card.run("abc")
    assert (" ".join(card.log), card.engines) == (order, set())
    assert [(run.way, bool(run.baseline)) for run in runs] == [("a", 0), ("b", 1), ("c", 1)]
    assert ("b, c did not fit" in str(report.summarise(work, runs)["warnings"])) == (room == 1)


def test_a_refused_setting_or_an_engine_too_large_by_itself_ends_the_run(monkeypatch):
    monkeypatch.setattr(turns, "host_has_room", lambda loaded: True)
    with pytest.raises(BenchError, match="a: out of memory"):
        Card(0).run("ab")
    card = Card(1)
    with pytest.raises(BenchError, match="b: "):
        card.run("ab", BenchError)
    assert card.log == []


def test_a_containers_memory_limit_is_heeded(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "LIMIT_FILES", ["absent", "limit"])
    monkeypatch.setattr(process, "_resident_bytes", lambda pid: 1000)
    loaded = [type("Engine", (), {"child": type("Child", (), {"pid": 1})})]
    for limit, fits in (("max\n", True), ("3500\n", True), ("2500\n", False)):
        (tmp_path / "limit").write_text(limit)
        assert process.host_has_room(loaded) == fits


@pytest.mark.parametrize(
    ("start", "kind", "message"),
    [
        (sys.exit, process.Crashed, "process died"),
        (partial(divmod, 1, 0), process.Crashed, "Traceback.*ZeroDivisionError"),
        (partial(int, "no memory"), process.Crashed, "no memory"),
        (partial(int, "a bad setting"), BenchError, "^invalid .* 'a bad setting'$"),
    ],
)
def test_only_a_refused_setting_is_not_worth_another_start(start, kind, message):
    contender = process.Subprocess(start)
    with pytest.raises(BenchError, match=f"(?s){message}") as caught:
        contender.prepare([])
    contender.close()
    assert caught.type is kind


def test_each_way_has_its_own_switch():
    def options(way, k=None, **changes):
        return engine_options(replace(WORK, **changes), way, k, 32)

    assert options("plain")["speculative_config"] is None
    assert options("eager")["enforce_eager"]
    assert options("eager-drafter")["speculative_config"]["enforce_eager"]
    assert "enforce_eager" not in str(options("replay"))
    unfused = {"additional_config": {"npu_spec": {"fused": False}}}
    settings = options("adaptive", engine_args=unfused)["additional_config"]["npu_spec"]
    assert settings == {"fused": False, "adaptive": True}
    swept = options("replay", 1, spec={"synthetic_acceptance_length": 2.8})["speculative_config"]
    assert swept == {"num_speculative_tokens": 1, "synthetic_acceptance_length": 2}


def test_an_engine_takes_the_cache_that_the_workload_fills_unless_told_otherwise():
    def blocks(**engine_args):
        options = engine_options(replace(WORK, engine_args=engine_args), "plain", None, 32)
        return options.get("num_gpu_blocks_override")

    assert 2 * 3 < blocks() < 16  # two requests of 93 tokens
    assert 1024 < blocks(max_model_len=32768) < 1040
    assert blocks(gpu_memory_utilization=0.4) is blocks(kv_cache_memory_bytes=1 << 30) is None


def test_transformers_is_timed_from_its_first_tokens_to_its_first_end():
    stopwatch = Stopwatch(eos=[2])
    for tokens in ([2, 5, 5, 5], [7, 7, 7], [8, 8], [2], [0, 0]):
        stopwatch.put(torch.tensor([tokens]))
    assert stopwatch.sample().tokens == 3


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def reply(self, text):
            mock.headers = str(self.headers)
            self.send_response(mock.status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "served"}]}))

        def do_POST(self):
            mock.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply("".join(f"data: {json.dumps(c)}\n\n" for c in mock.chunks) + "data: [DONE]")

    mock = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    mock.status, mock.bodies, mock.url = 200, [], f"http://127.0.0.1:{mock.server_port}"
    mock.chunks = [{"choices": [{"text": "a"}]}] * 3 + [{"usage": {"completion_tokens": 10}}]
    threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
    yield mock
    mock.shutdown()
    mock.server_close()


def test_a_server_gets_the_same_token_ids_and_is_credited_with_its_own_count(server):
    peer = Server(WORK, "peer", server.url + "/v1/")
    sample = peer.take_turn(Case(2, 3), WORK.prompts[3])
    assert (sample.tokens, len(sample.first_token_seconds)) == (2 * 9, 2)
    assert sorted(body["prompt"] for body in server.bodies) == WORK.prompts[3]
    assert {(body["model"], body["max_tokens"]) for body in server.bodies} == {("served", 10)}
    assert peer.take_turn(Case(2, 3, 100.0), WORK.prompts[3]).tokens == 2 * 10


def test_the_first_server_is_the_baseline_without_plain(server, tmp_path, capsys):
    peers = f"--server one={server.url} --server two={server.url}"
    assert main(["bench", *f"--shape tiny --contexts 2 --rounds 3 {peers} --ways".split()]) == 0
    assert "x one" in capsys.readouterr().out
    one, two = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert two["speedup"] == two["tokens_per_second"] / one["tokens_per_second"]
    prompts = [body["prompt"] for body in server.bodies[2:]]  # after each one's warm-up
    assert prompts[::2] == prompts[1::2] != prompts[:1] * 3


def test_without_the_extra_only_the_plot_is_missing(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert (
        main(["bench", *f"--shape tiny --contexts 2 --server a={server.url} --ways".split()]) == 0
    )
    out, err = capsys.readouterr()
    assert "pip install" in err.splitlines()[0] and "Wrote bench.json." in out
    assert [path.name for path in tmp_path.iterdir()] == ["bench.json"]


def test_a_server_is_not_sent_the_users_openai_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    Server(WORK, "peer", server.url)
    assert "private" not in server.headers


def test_a_failing_server_is_named(server):
    peer = Server(WORK, "peer", server.url)
    server.chunks.pop()
    with pytest.raises(BenchError, match=r"peer .* with token counts"):
        peer.decode([[1]], 2)
    server.chunks.append({"error": {"message": "the engine died"}})
    with pytest.raises(BenchError, match=r"peer .* no whole answer.*the engine died"):
        peer.decode([[1]], 2)
    server.status = 400
    with pytest.raises(BenchError, match=r"peer .* answered 400"):
        peer.decode([[1]], 2)
    server.shutdown()
    server.server_close()
    with pytest.raises(BenchError, match="cannot be reached"):
        peer.decode([[1]], 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "one of the arguments model --shape is required"),
        ("model --shape tiny", "not allowed with"),
        ("model --batch-sizes 1 0", "must be at least 1"),
        ("model --tokens 1", "must be at least 2"),
        ("model --temperature nan", "must be at least 0"),
        ("model --speculative-config {", "is not JSON"),
        ("model --engine-args []", "must be a JSON object"),
        ("model --prompts absent.json", "cannot read absent.json"),
        ("model --prompts numbers.json", "item 1: a prompt is a text"),
        ("model --k 2", "need --speculative-config"),
        ("--shape tiny --k 2 --ways plain", "needs a way that drafts"),
        ("model --arrivals 0", "must be at least 0.001"),
        ("model --requests 5", "needs --arrivals"),
        ("model --arrivals 1 --transformers", "only whole batches"),
        ("model --arrivals 1 --batch-sizes 1 2", "give one of --batch-sizes"),
        ("model --server 127.0.0.1", "must be like"),
        ("model --ways replay", "need --speculative-config"),
        ("model --synthetic 2", "need --speculative-config"),
        ("--shape tiny --ways", "nothing to time"),
        (".", "Cannot load ."),
    ],
)
def test_bad_input_gets_a_clear_error(arguments, message, tmp_path, capsys):
    (tmp_path / "numbers.json").write_text("[1]")
    try:
        status = main(["bench", *arguments.split()])
    except SystemExit as stop:
        status = stop.code
    assert status
    assert message in capsys.readouterr().err
