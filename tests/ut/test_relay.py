"""A child's tests as the parent shows them, in a small project with planted faults."""

import re
import subprocess
import sys

import pytest

CONFTEST = """
from tests.helpers import relay

pytest_addoption = relay.add_options

def pytest_configure(config):
    if config.getoption("--relay"):
        (config.rootpath / "started").touch()
    relay.configure(config, [relay.Suite("kid", ("own",), ("shared",), (), {"IN_KID": "1"})])
"""
FILES = {
    "pytest.ini": "[pytest]\nmarkers = slow",
    "conftest.py": CONFTEST,
    "test_parent.py": "def test_here(): pass",
    "shared/test_shared.py": """
import os
def test_both(): assert "IN_KID" not in os.environ, "planted"
""",
    "own/test_own.py": """
import os, pytest
os.environ["IN_KID"]
def test_passes(): pass
@pytest.mark.slow
def test_skips(): pytest.skip("no reason")
""",
}
HERE, BOTH = "test_parent.py::test_here", "shared/test_shared.py::test_both"
PASSES, SKIPS = "own/test_own.py::test_passes[kid]", "own/test_own.py::test_skips[kid]"


@pytest.fixture
def run(tmp_path):
    def run(*words, fault=None):
        for name, text in (FILES | ({"own/test_fault.py": fault} if fault else {})).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-m", "pytest", "-v", "-ra", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        outcomes = dict(re.findall(r"^(\S+::\S+) ([A-Z]+)", done.stdout, re.MULTILINE))
        return done.returncode, outcomes, done.stdout

    return run


def test_a_planted_failure_shows_as_that_one_test(run):
    status, outcomes, output = run()
    assert status == 1 and "AssertionError: planted" in output
    assert outcomes == {
        **dict.fromkeys([HERE, BOTH, PASSES], "PASSED"),
        f"{BOTH}[kid]": "FAILED",
        SKIPS: "SKIPPED",
    }
    assert "1 failed, 3 passed, 1 skipped" in output


@pytest.mark.parametrize(
    ("words", "status", "selected"),
    [
        (["own"], 0, {PASSES, SKIPS}),
        (["own/test_own.py::test_passes"], 0, {PASSES}),
        ([f"{BOTH}[kid]"], 1, {f"{BOTH}[kid]"}),
        (["-k", "passes or here"], 0, {PASSES, HERE}),
        (["-k", "not kid"], 0, {HERE, BOTH}),
        (["-m", "slow"], 0, {SKIPS}),
    ],
)
def test_a_child_gets_the_selection(run, words, status, selected):
    found, outcomes, output = run(*words)
    assert (found, set(outcomes)) == (status, selected), output


def test_no_child_starts_for_other_paths(run, tmp_path):
    assert run("test_parent.py")[:2] == (0, {HERE: "PASSED"})
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import os; os._exit(0)", "kid process exited with 0"),
        ("import os\ndef test_dies(): os._exit(9)", "kid process exited with 9"),
        ("import atexit, os; atexit.register(os._exit, 9)", "kid process exited with 9"),
    ],
    ids=["an error in collection", "in collection", "in a test", "at exit"],
)
def test_a_child_that_breaks_fails_the_run(run, fault, message):
    status, _, output = run("own", fault=fault)
    assert status in (1, 2) and message in output


def test_a_test_that_the_child_lacks_fails_the_run(run):
    status, _, output = run("own/test_own.py::test_absent", "test_parent.py")
    assert status == 2 and "not found" in output
