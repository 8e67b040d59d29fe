"""The example's scripts make a head that the engine serves, for each dense family."""

import argparse
import json
import runpy
import sys
from itertools import pairwise

import pytest
import torch

from tests.helpers.drafts import watch_drafts
from tests.helpers.engine import DEVICE, NO_LOOKUP, assert_greedy, drafted_by, engine, greedy
from tests.helpers.models.hybrid import HYBRIDS, make_hybrid
from tests.helpers.models.targets import GEMMA_ROPES, make_target
from tests.helpers.models.zoo import Checkpoint
from tests.helpers.processes import ROOT

EXAMPLE = ROOT / "examples/smollm2-135m-eagle3"
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=10000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
GEMMA = {"layer_types": list(GEMMA_ROPES) * 2, "tie_word_embeddings": True}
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
    for name in ("common", "evaluate", "head", "prompts", "target"):
        sys.modules.pop(name, None)


def recipe_of(target, work_dir=None):
    from common import Recipe

    return Recipe(argparse.Namespace(target=target, work_dir=work_dir))


@torch.no_grad()
def assert_training_sees_the_target(recipe, module, chats):
    """The states of every chat, however its row moved in the batch, and the teacher's logits."""
    from head import Head

    states = torch.cat([chat["states"] for chat in chats]).float()
    head = Head(recipe, torch.ones(recipe.vocab), states)
    cap = getattr(module.config, "final_logit_softcapping", None)
    for chat in chats:
        output = module(chat["tokens"][None], output_hidden_states=True)
        *aux, last = chat["states"].float().unbind(1)
        for saved, layer in zip(aux, recipe.aux_layers, strict=True):
            torch.testing.assert_close(saved, output.hidden_states[layer][0], rtol=0.01, atol=0.01)
        logits = (output.logits[0] / cap).atanh() * cap if cap else output.logits[0]
        centred = logits - logits.mean(-1, keepdim=True)
        torch.testing.assert_close(last @ head.teacher.T, centred, rtol=0, atol=0.08)


@torch.no_grad()
def drafts_of(drafter, module, text):
    """Those of evaluate.py's head, from an empty cache."""
    states = module(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    aux = torch.cat([states[layer][0] for layer in drafter.recipe.aux_layers], -1)
    tokens, hidden, drafts = torch.tensor(text[1:]), drafter.linear(aux, "fc"), []
    for start in (0, len(text) - 1, len(text)):
        tokens, hidden = drafter.forward(tokens, hidden, start)
        drafts.append(int(tokens))
    return drafts


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("mistral", {"sliding_window": None}),  # vLLM would give the head this window too.
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3_5", {"num_attention_heads": 6}),  # As in the 27B model, no divisor of the width.
        ("qwen3_5_text", {"tie_word_embeddings": True}),
        ("gemma3", GEMMA),
        ("gemma3_vision", GEMMA),
        ("glm4", {}),
        ("granite", {}),
    ],
)
def test_a_head_for_another_target(zoo, script, tmp_path, capsys, family, changes):
    from evaluate import Drafter, simulate

    make = make_hybrid if family in HYBRIDS else make_target
    target = zoo.save(make(family, num_hidden_layers=4, **changes))
    recipe = recipe_of(target.path, tmp_path)
    flags = "--target", target.path, "--work-dir", tmp_path
    script("generate.py", *flags, "--shards", 1, "--chats", 6)
    assert_training_sees_the_target(recipe, target.module, torch.load(tmp_path / "shard-000.pt"))

    script("train.py", *flags, "--minutes", 1e-9)  # one update
    script("evaluate.py", *flags, "--prompts", 2, "--max-tokens", 16)
    assert "tokens a step: " in capsys.readouterr().out
    evaluated = torch.load(tmp_path / "evaluation.pt")
    drafter = Drafter(recipe, recipe.head_dir / "model.safetensors", evaluated["embedding"])
    chats = evaluated["chats"]
    prompts = [tokens[:length].tolist() for tokens, _, length in chats]

    head = Checkpoint(str(recipe.head_dir), None)
    with engine(target, drafted_by(head, 3, "eagle3"), [1], **NO_LOOKUP) as llm:
        histories = [watch_drafts(llm, [prompt], greedy(24))[0] for prompt in prompts]
    for prompt, chat, history in zip(prompts, chats, histories, strict=True):
        assert_greedy(target, [prompt], [history[-1][0][len(prompt) :]])
        for text, drafts in history:
            assert drafts == drafts_of(drafter, target.module, text), f"after {len(text)} tokens"
        accepted = [len(new) - len(old) - 1 for (old, _), (new, _) in pairwise(history)]
        simulated = simulate(drafter, *chat)[:-1]  # The end of the text cuts its last step short.
        assert accepted[: len(simulated)] == simulated


def test_the_default_target_gives_the_committed_config(script):
    from common import DEFAULT_TARGET

    recipe = recipe_of(DEFAULT_TARGET)
    assert recipe.head_config() == json.loads((EXAMPLE / "config.json").read_text())
    assert recipe.head_dir == EXAMPLE


def test_another_family_is_refused(zoo, script):
    with pytest.raises(SystemExit, match="not one of llama, mistral, qwen2, qwen3"):
        script("generate.py", "--target", zoo.target("qwen3_moe").path)
