"""The example's scripts make a head that the engine serves, for each dense family."""

import argparse
import json
import runpy
import sys

import pytest
import torch

from tests.e2e.engine import DEVICE, assert_greedy, counters, drafted_by, engine, generate, greedy
from tests.models.targets import make_target
from tests.models.zoo import Checkpoint
from tests.processes import ROOT

EXAMPLE = ROOT / "examples/smollm2-135m-eagle3"
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=10000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE != "cpu", reason="the scripts use no device of the plugin"),
]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(EXAMPLE / name), run_name="__main__")

    yield run
    torch.set_flush_denormal(False)
    for name in ("common", "head", "prompts"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_a_head_for_another_target(zoo, script, tmp_path, capsys, family, changes):
    target = zoo.save(make_target(family, num_hidden_layers=4, **changes))
    flags = "--target", target.path, "--work-dir", tmp_path
    script("generate.py", *flags, "--shards", 1, "--chats", 9)
    chat = torch.load(tmp_path / "shard-000.pt")[0]
    with torch.no_grad():
        states = target.module(chat["tokens"][None], output_hidden_states=True).hidden_states
    for saved, layer in zip(chat["states"].unbind(1), (2, 3), strict=False):
        torch.testing.assert_close(saved.float(), states[layer][0], rtol=0.01, atol=0.01)

    script("train.py", *flags, "--minutes", 1e-9)  # one update
    script("evaluate.py", *flags, "--prompts", 2, "--max-tokens", 8)
    assert "tokens a step: " in capsys.readouterr().out
    head = Checkpoint(str(tmp_path / "head"), None)
    prompt = torch.load(tmp_path / "shard-000.pt")[-1]
    prompts = [prompt["tokens"][: prompt["answer_start"]].tolist()]
    with engine(target, drafted_by(head, 3, "eagle3"), [1]) as llm:
        assert_greedy(target, prompts, generate(llm, prompts, greedy(40)))
        assert counters(llm)[1][0] > 0


def test_the_default_target_gives_the_committed_config(script):
    from common import DEFAULT_TARGET, Recipe

    recipe = Recipe(argparse.Namespace(target=DEFAULT_TARGET, work_dir=None))
    assert recipe.head_config() == json.loads((EXAMPLE / "config.json").read_text())
    assert recipe.head_dir == EXAMPLE


def test_another_family_is_refused(zoo, script):
    with pytest.raises(SystemExit, match="not one of llama, mistral, qwen2, qwen3"):
        script("generate.py", "--target", zoo.target("qwen3_moe").path)
