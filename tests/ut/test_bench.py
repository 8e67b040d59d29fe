"""The bench's arithmetic, its reports, its client for servers, and what it refuses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
import torch

from vllm_npu_spec.cli.bench import plot, report
from vllm_npu_spec.cli.bench.engine import engine_options
from vllm_npu_spec.cli.bench.peers import Server, Stopwatch
from vllm_npu_spec.cli.bench.workload import BenchError, Run, Sample, Workload
from vllm_npu_spec.cli.main import main

SPEC = {"method": "eagle3", "rejection_sample_method": "synthetic"}
WORK = Workload("model", SPEC, {}, {3: [[1, 2, 3], [4, 5, 6]]}, [2], 1, 10, 0.0, 1)
FACTS = {"device": "a chip", "used_bytes": 1, "weight_bytes": 900, "kv_bytes_a_token": 2}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")  # or the command would leave its own


@pytest.fixture
def summary():
    def sample(seconds, yields):
        return Sample(seconds, sum(yields), 2, 100, 0.002, 0.1, yields)

    repeats = [sample(seconds, [3, 1, 2, 2]) for seconds in (9, 0.5, 0.1)]
    runs = [
        Run("plain", 2, 3, [sample(0.5, [1] * 4)], FACTS | {"k": 0, "bandwidth": 10_000}),
        Run("replay", 2, 3, repeats, FACTS | {"k": 2, "bandwidth": 7_000}),
        Run("a <peer>", 2, 3, [Sample(1, 4)]),
    ]
    return report.summarise(WORK, runs)


def test_figures_come_from_the_median_repeat_and_the_best_bandwidth(summary):
    expected = {
        "tokens_per_second": 16,
        "over_plain": 2,
        "ms_per_token": 125,
        "tokens_per_step": 2,
        "step_ms": 250,
        "host_ms": 1,
        "floor_ms": 100,
        "floor_share": 0.4,
    }
    row = summary["rows"][1]
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert row["acceptance"] == [0.75, 0.25]


def test_the_table_and_the_plot_show_every_row_and_the_synthetic_label(summary):
    assert report.table(summary["rows"]).splitlines()[3].split()[-3:] == ["4.00", "0.50", "500.00"]
    svg = plot.plot("title", report.conditions(summary), plot.panels_of(summary["rows"]))
    root = ElementTree.fromstring(svg)
    texts = "|".join(root.itertext())
    assert "SYNTHETIC: set acceptance" in texts
    assert "a <peer>" in texts
    plain, replay, peer = (int(bar.get("width")) for bar in root if bar.get("height") == "18")
    assert (plain, peer) == pytest.approx((replay / 2, replay / 4), abs=1)


def test_each_way_has_its_own_switch():
    assert engine_options(WORK, "plain")["speculative_config"] is None
    assert engine_options(WORK, "eager")["enforce_eager"]
    assert engine_options(WORK, "eager-drafter")["speculative_config"]["enforce_eager"]
    assert engine_options(WORK, "adaptive")["additional_config"]["npu_spec"]["adaptive"]
    assert "enforce_eager" not in str(engine_options(WORK, "replay"))


def test_transformers_is_timed_from_its_first_tokens_to_its_first_end():
    stopwatch = Stopwatch(eos=[2])
    for tokens in ([2, 5, 5, 5], [7, 7, 7], [8, 8], [2], [0, 0]):
        stopwatch.put(torch.tensor([tokens]))
    assert stopwatch.sample().tokens == 3


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def reply(self, text):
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
    (run,) = Server("peer", server.url + "/v1/").time(WORK)
    assert run.samples[0].tokens == 2 * 9
    assert sorted(body["prompt"] for body in server.bodies[-2:]) == WORK.prompts[3]
    assert {(body["model"], body["max_tokens"]) for body in server.bodies[-2:]} == {("served", 10)}


def test_a_failing_server_is_named(server):
    peer = Server("peer", server.url)
    server.chunks.pop()
    with pytest.raises(BenchError, match=r"peer .* with token counts"):
        peer.time(WORK)
    server.status = 400
    with pytest.raises(BenchError, match=r"peer .* answered 400"):
        peer.time(WORK)
    server.shutdown()
    server.server_close()
    with pytest.raises(BenchError, match="cannot be reached"):
        peer.time(WORK)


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
        ("model --prompts numbers.json", "a list of strings"),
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
