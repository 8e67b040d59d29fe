"""Which way wins, and which stored verdicts are believed."""

import pytest

from vllm_npu_spec.ops.ways import ANY_SIZE, Ways
from vllm_npu_spec.proof import store
from vllm_npu_spec.proof.examiner import Verdict
from vllm_npu_spec.proof.ranking import fastest

SIZES, STEP = (1, 8, 64), (0.010, 0.015, 0.040)


def timed(*device, host=(0, 0, 0)):
    return Verdict(None, [x and x / 1000 for x in device], [x / 1000 for x in host])


def test_a_near_tie_goes_to_the_plain_way():
    plain = timed(1, 1, 1)
    assert fastest({"plain": plain, "other": timed(0.99, 0.98, 0.99)}, SIZES, STEP, False) == [
        (ANY_SIZE, "plain")
    ]
    assert fastest({"plain": plain, "other": timed(0.9, 0.9, 0.9)}, SIZES, STEP, False) == [
        (ANY_SIZE, "other")
    ]


def test_host_time_counts_until_the_card_hides_it():
    ways = {"rows": timed(3, 4, 9, host=(13, 13, 13)), "masked": timed(4, 5, 10, host=(1, 1, 1))}
    chosen = Ways(attention=fastest(ways, SIZES, STEP, True))
    assert [chosen.of("attention", n) for n in (1, 16, 24, 500)] == ["masked"] * 2 + ["rows"] * 2
    assert chosen.in_words() == {"attention": "masked up to 22, rows"}


def test_a_way_that_the_host_does_not_slow_is_credited_in_full():
    ways = {"rows": timed(3, 3, 3, host=(13, 13, 13)), "sparse": timed(4, 4, 4)}
    assert fastest(ways, SIZES, STEP, True)[0] == (22, "sparse")


def test_waiting_pays_only_where_slack_rows_cost_more_than_the_gap():
    ways = {"wait": timed(1, 2, 10), "ahead": timed(1.5, 3, 17)}
    assert fastest(ways, SIZES, STEP, True) == [(22, "ahead"), (ANY_SIZE, "wait")]


def test_a_way_is_not_taken_at_a_size_that_it_cannot_run():
    ways = {"gather": timed(2, 2, 2), "dispatch": timed(1, 1, None)}
    assert fastest(ways, SIZES, STEP, True) == [(22, "dispatch"), (ANY_SIZE, "gather")]


@pytest.mark.parametrize("damage", ["cut", "edited", "binary", "foreign", "empty"])
def test_a_damaged_or_foreign_file_is_ignored(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    ways = {"rope": [(ANY_SIZE, "torch")]}
    record = store.Record(model="m", setting="a", faults={}, seconds={}, sizes=[1], ways=ways)
    store.write(record)
    path = store.path_of("a")
    assert store.read(path) == record
    text = path.read_bytes()
    if damage == "foreign":
        path = path.rename(store.path_of("b"))
    else:
        kinds = {"cut": text[:-9], "edited": text.replace(b"torch", b"npu"), "binary": b"\xff" * 9}
        path.write_bytes(kinds.get(damage, b""))
    assert store.read(path) is None and not list(store.read_all())
