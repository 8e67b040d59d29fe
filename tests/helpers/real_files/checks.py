"""Compare an engine with what real tools recorded."""

import shutil

import huggingface_hub
import torch

from tests.helpers.engine import EXACT, greedy, run
from tests.helpers.margins import HALF_MARGIN
from tests.helpers.real_files.heads import TARGET, TARGET_REPOSITORY, K
from tests.helpers.real_files.sources import FILES, recorded


def logprob_errors(llm, name, key):
    """How far the engine is, on a fixed text, from what was recorded in the tool's environment."""
    record = recorded(name)
    (result,) = run(llm, [record["text"]], greedy(1, prompt_logprobs=0))
    pairs = zip(record["text"][1:], result.prompt_logprobs[1:], strict=True)
    found = torch.tensor([logprobs[token].logprob for token, logprobs in pairs])
    return (found - torch.tensor(record[key])).abs()


def cache_the_target(tmp_path, monkeypatch):
    """The target is in the hub's cache, as after a download, and the hub is off limits."""
    repository, commit = tmp_path / f"models--{TARGET_REPOSITORY.replace('/', '--')}", "0" * 40
    shutil.copytree(FILES / TARGET, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def assert_recorded_drafts(drafts, passes):
    """Once a near tie has gone the other way, the record does not tell the later drafts."""
    assert len(drafts) == K
    for draft, choices in zip(drafts, passes, strict=True):
        assert dict(choices).get(draft, torch.inf) < (1e-3 if EXACT else HALF_MARGIN)
        if draft != choices[0][0]:
            break
