"""Hangs, crashes and the report of `check`, with a stand-in for the probes and so no torch."""

import json
import os
import time
from contextlib import suppress

import psutil
import pytest

from tests.helpers.processes import ROOT
from vllm_npu_spec.tools.check import command
from vllm_npu_spec.tools.check.catalogue import PROBES, Probe
from vllm_npu_spec.tools.main import main

SITE = """
import os, sys, time, types
from vllm_npu_spec.proof.errors import NotApplicable
from vllm_npu_spec.tools.check.probes import install
from vllm_npu_spec.tools.check.probing import Prober

def wrong():
    raise AssertionError("too large")

def broken():
    raise RuntimeError("the cause")

def moot():
    raise NotApplicable("one card")

def with_hung_peer():
    peer = Prober()
    peer.send(("fake", "first"))
    with open("peer", "w") as file:
        file.write(peer.answer(60)["detail"])
    peer.send(("fake", "hang"))
    time.sleep(600)

fake = sys.modules["vllm_npu_spec.tools.check.probes.fake"] = types.ModuleType("fake")
pid = lambda: str(os.getpid())
vars(fake).update(first=pid, second=pid, wrong=wrong, broken=broken, moot=moot)
vars(fake).update(with_hung_peer=with_hung_peer)
vars(fake).update(hang=lambda: time.sleep(600), crash=os.abort)
install.stack = broken
install.device = lambda: vars(fake).update(opened=pid) or ""
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}")
    monkeypatch.chdir(tmp_path)

    def run(probes, *arguments):
        monkeypatch.setattr(command, "PROBES", probes)
        seconds = "10" if any("hang" in p.name or "hung" in p.name for p in probes) else "60"
        return main(["check", "--timeout", seconds, *arguments]), capsys.readouterr().out

    return run


def fake(name, *needs):
    return Probe("fake", name, f"claim of {name}", "Do this.", needs)


@pytest.mark.parametrize(
    ("fault", "status", "detail", "logged"),
    [
        ("hang", "hang", "No answer in 10 s", "sitecustomize.py"),
        ("crash", "crash", "signal 6", "Aborted"),
        ("broken", "fail", "the cause", "Traceback"),
    ],
)
def test_the_rest_go_on_in_a_fresh_process(check, fault, status, detail, logged):
    code, out = check([fake("first"), fake(fault), fake("second")], "--json")
    first, failed, second = json.loads(out)["probes"]
    assert (code, first["status"], failed["status"], second["status"]) == (
        1,
        "pass",
        status,
        "pass",
    )
    assert detail in failed["detail"] and logged in failed["log"]
    assert first["detail"] != second["detail"]
    for row in first, second:
        with pytest.raises(ProcessLookupError):
            os.kill(int(row["detail"]), 0)


def test_a_hang_leaves_no_second_rank_behind(check, tmp_path):
    _, out = check([fake("with_hung_peer")], "--json")
    assert [row["status"] for row in json.loads(out)["probes"]] == ["hang"]
    with suppress(psutil.NoSuchProcess):
        peer, deadline = psutil.Process(int((tmp_path / "peer").read_text())), time.time() + 5
        while peer.status() != psutil.STATUS_ZOMBIE:
            if time.time() > deadline:
                peer.kill()
                pytest.fail("The second rank outlived the first.")
            time.sleep(0.05)


def test_a_probe_that_does_not_apply_is_no_pass_and_no_failure(check):
    code, out = check([fake("moot"), fake("first", "moot")])
    assert code == 0 and "1 n/a, 1 pass" in out
    assert out.startswith("n/a   moot") and "one card" in out and "Do this." not in out


def test_what_needs_a_lost_probe_is_skipped(check):
    probes = [fake("crash"), fake("first", "crash"), fake("wrong"), fake("second", "wrong")]
    code, out = check(probes)
    rows = [line.split()[:2] for line in out.splitlines() if "claim of" in line]
    assert rows == [["CRASH", "crash"], ["skip", "first"], ["FAIL", "wrong"], ["pass", "second"]]
    assert code == 1 and "too large\n      Do this." in out


def test_a_fresh_process_opens_the_device_again(check):
    _, out = check([Probe("install", "device", ""), fake("crash"), fake("opened")], "--json")
    assert [row["status"] for row in json.loads(out)["probes"]] == ["pass", "crash", "pass"]


def test_a_broken_install_ends_the_run_with_no_traceback(check):
    code, out = check([PROBES[0], fake("first")])
    assert code == 1 and "the cause" in out and "1 fail, 1 not run" in out
    assert "Traceback" not in out


def test_success_exits_with_zero(check):
    code, out = check([fake("first"), fake("wrong")], "--only", "first")
    assert code == 0 and "PASSED" in out


def test_a_probe_needs_only_earlier_ones():
    names = [probe.name for probe in PROBES]
    assert len(set(names)) == len(names)
    assert all(set(probe.needs) <= set(names[:at]) for at, probe in enumerate(PROBES))
