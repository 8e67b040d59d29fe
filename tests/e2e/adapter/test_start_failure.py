"""When `vllm serve` cannot start, the last line of its log says why."""

import json
import multiprocessing
import os
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import ValidationError
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.helpers.configs import configure, edited
from tests.helpers.engine import DEVICE, DTYPE, drafted_by
from tests.helpers.server import START_SECONDS, free_port, launch
from vllm_npu_spec.adapter.server.startup import NOTE
from vllm_npu_spec.loading.quantization import formats
from vllm_npu_spec.loading.quantization.formats import find_description

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
SERVE = "/usr/bin/vllm serve model"


@pytest.fixture
def run_as(monkeypatch):
    """Build the server's parser, as the program with this command line does."""
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setenv(NOTE, "")

    def run_as(line):
        monkeypatch.setattr(sys, "argv", line.split())
        return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())

    return run_as


@pytest.fixture
def log_of(capsys):
    """What this process prints if nobody catches the error that `configure` raises."""

    def log_of(model, raises=Exception, **options):
        with pytest.raises(raises) as caught:
            configure(model, **options)
        capsys.readouterr()
        sys.excepthook(caught.type, caught.value, caught.tb)
        return capsys.readouterr().err

    return log_of


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            dict(enable_prompt_embeds=True),
            "vllm-npu-spec does not support prompt embeddings. Start without "
            "--enable-prompt-embeds.",
        ),
        (
            dict(speculative_config=NGRAM | {"disable_padded_drafter_batch": False}),
            "This vLLM's SpeculativeConfig has no key 'disable_padded_drafter_batch'. Remove it, "
            "or correct its spelling.",
        ),
        (
            dict(speculative_config=NGRAM | {"num_speculative_tokens": 0}),
            "SpeculativeConfig cannot take num_speculative_tokens=0. Input should be greater "
            "than 0.",
        ),
    ],
)
def test_a_refusal_is_one_line(zoo, run_as, log_of, options, reason):
    run_as(SERVE)
    assert log_of(zoo.target(), ValidationError, **options) == f"Cannot start: {reason}\n"


def test_any_other_error_keeps_its_traceback(zoo, run_as, log_of):
    run_as(SERVE)
    log = log_of(zoo.target(), TypeError, no_such_option=1)
    assert "Traceback" in log and "no_such_option" in log.splitlines()[-1]


@pytest.mark.parametrize("line", ["mine.py", "mine.py serve", "vllm run-batch", SERVE])
def test_other_programs_and_a_started_server_keep_their_traceback_and_children(
    zoo, run_as, log_of, monkeypatch, line
):
    parser, child = run_as(line), Mock()
    monkeypatch.setattr(multiprocessing, "active_children", lambda: [child])
    if line == SERVE:
        app = FastAPI()
        for name in parser.get_default("middleware"):
            app.add_middleware(pkgutil.resolve_name(name))
        with TestClient(app):  # which starts it
            pass
    assert "Traceback" in log_of(zoo.target(), ValidationError, enable_prompt_embeds=True)
    child.terminate.assert_not_called()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("owner", ["target", "drafter"])
def test_a_byte_order_mark_is_named(zoo, run_as, log_of, owner, encoding):
    run_as(SERVE)
    paths = {"target": edited(zoo, zoo.target()), "drafter": edited(zoo, zoo.target())}
    file = Path(paths[owner], "config.json")
    file.write_text(file.read_text(), encoding=encoding)
    spec = drafted_by(zoo.target(), 2, model=paths["drafter"])
    log = log_of(paths["target"], speculative_config=spec)
    assert log.startswith("Cannot start: ") and log.count("\n") == 1
    assert paths[owner] in log and "byte-order mark" in log
    assert ("UTF-8 BOM" if encoding == "utf-8-sig" else "byte 0xff in position 0") in log


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_plugins_own_reader_takes_a_byte_order_mark(tmp_path, encoding):
    description = {"model_quant_type": "W8A8"}
    (tmp_path / "quant_model_description.json").write_text(json.dumps(description), encoding)
    assert find_description(str(tmp_path), None) == description


def test_modelscope_is_asked_only_for_a_description_that_it_lists(monkeypatch):
    """Its client raises an error of its own for a missing file."""
    monkeypatch.setattr(formats, "envs", SimpleNamespace(VLLM_USE_MODELSCOPE=True))
    monkeypatch.setattr(formats, "get_hf_file_to_dict", lambda _, model, *__: {"a/int8": {}}[model])
    monkeypatch.setattr(formats, "file_or_path_exists", lambda model, *_: model == "a/int8")
    assert [find_description(model, None) for model in ("a/float", "a/int8")] == [None, {}]


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "npu-sim", reason="the device plays no part, and the rig is slow")
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        pytest.param(
            ["--enable-prompt-embeds"], "Start without --enable-prompt-embeds.", id="front-end"
        ),
        pytest.param(["--kv-cache-memory-bytes", "100K"], "KV cache", id="engine"),
        pytest.param(["--distributed-executor-backend", "mp"], "Download it again.", id="worker"),
    ],
)
def test_the_log_ends_with_the_reason(zoo, tmp_path, flags, reason):
    model = edited(zoo, zoo.target())
    if "Download" in reason:
        os.truncate(Path(model, "model.safetensors"), 5000)
    with launch(tmp_path, model, "--dtype", DTYPE, "--enforce-eager", *flags) as server:
        assert server.process.wait(START_SECONDS) == 1
    last = server.log.read_text().splitlines()[-1]
    assert last.startswith("Cannot start: ") and reason in last


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "npu-sim", reason="the device plays no part, and the rig is slow")
def test_a_headless_node_says_why_and_fails(zoo, tmp_path):
    model = edited(zoo, zoo.target())
    os.truncate(Path(model, "model.safetensors"), 5000)
    flags = [model, "--dtype", DTYPE, "--enforce-eager", "--data-parallel-address", "127.0.0.1"]
    flags += ["--data-parallel-rpc-port", free_port(), "--data-parallel-size-local"]
    with launch(tmp_path, *flags, 0), launch(tmp_path, *flags, 1, "--headless") as node:
        assert node.process.wait(START_SECONDS) == 1
    assert node.log.read_text().endswith("Download it again.\n")
