"""The GRPO example, with the real TRL."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.helpers.engine import DEVICE
from tests.helpers.processes import ROOT


@pytest.mark.slow
@pytest.mark.skipif(
    DEVICE != "cpu" or not find_spec("trl"), reason="needs the CPU and the trl group"
)
def test_the_rollouts_have_the_trainers_logprobs_after_each_update():
    output = subprocess.check_output([sys.executable, ROOT / "examples/grpo.py"], text=True)
    gaps = [float(gap) for gap in re.findall(r"largest logprob gap (\S+)", output)]
    assert len(gaps) == 4 and max(gaps) < 1e-3
    stats = json.loads(re.search(r'^{"decode_steps".*', output, re.M)[0])
    assert stats["replays"] == stats["decode_steps"] < 4 * 23  # Without drafts, it takes that many.
