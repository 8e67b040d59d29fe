"""The dry run's tests, in a process of their own: there the device holds meta tensors."""

import subprocess
import sys

import pytest

from tests.helpers.processes import ROOT

pytestmark = pytest.mark.skipif("config.getoption('--device')", reason="it needs no device")


@pytest.mark.timeout(0)  # Each of the child's tests has its own limit.
def test_the_dry_runs_pass_and_planted_faults_are_caught(dry_suite):
    child, log = dry_suite
    assert child.wait() == 0, log.read_text()[-20_000:]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--layers 3 serve MODEL", "a line that starts with `vllm serve`"),
        ("--card-gib 0 vllm serve MODEL", "invalid positive float value"),
        ("--json missing/report.json vllm serve MODEL", "the folder missing does not exist"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(words, message):
    command = [sys.executable, "-m", "vllm_npu_spec.tools.dry_run", *words.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr
