"""The command lines of `dry-run` and `simulate`, outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(sys.executable).with_name("vllm-npu-spec")


def command(folder, *words, **variables):
    return subprocess.run(
        [PROGRAM, *words], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dry-run --layers 3 serve MODEL", "a line that starts with `vllm serve`"),
        ("dry-run --card-gib 0 vllm serve MODEL", "invalid positive float value"),
        ("dry-run --json missing/out.json vllm serve MODEL", "the folder missing does not exist"),
        ("simulate", "give a command to run"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(tmp_path, words, message):
    done = command(tmp_path, *words.split(), XDG_CACHE_HOME=str(tmp_path))
    assert done.returncode == 2 and message in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["simulate true", "dry-run vllm serve MODEL"])
def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path, words):
    (tmp_path / "file").touch()
    done = command(tmp_path, *words.split(), XDG_CACHE_HOME=str(tmp_path / "file"))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert str(tmp_path / "file" / "vllm-npu-spec") in done.stderr


def test_simulate_passes_on_the_arguments_and_the_status(tmp_path):
    code = """
import importlib.metadata, sys
print(importlib.metadata.version("torch-npu"), *sys.argv[1:])
sys.exit(7)
"""
    done = command(tmp_path, "simulate", sys.executable, "-c", code, "--help", "--", "-h")
    assert (done.returncode, done.stdout) == (7, "2.14.0 --help -- -h\n"), done.stderr


def test_simulate_names_a_missing_command(tmp_path):
    done = command(tmp_path, "simulate", "./missing")
    assert done.returncode == 1 and "cannot run ./missing" in done.stderr
