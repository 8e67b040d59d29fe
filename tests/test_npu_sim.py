"""The rig's own tests and the end-to-end suite on npu-sim, which needs a process of its own."""

import pytest


@pytest.mark.timeout(0)  # Each of the child's tests has its own limit.
@pytest.mark.parametrize("tier", ["default", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_suite_passes_on_npu_sim(npu_sim_suite, tier, capsys):
    child, log = npu_sim_suite
    assert child.wait() == 0, log.read_text()[-20_000:]
    with capsys.disabled():
        print(f"\nnpu-sim ({tier}): {log.read_text().splitlines()[-1]}")
