"""Every `vllm serve` line of the docs starts and answers, with tiny models in place of its own."""

import json
import re
import shlex
from dataclasses import fields

import pytest
from vllm import LLMEngine, SamplingParams
from vllm.config import SpeculativeConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.inputs import TokensPrompt
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.helpers.engine import DEVICE, assert_greedy, drafted_by, prompts_of
from tests.helpers.margins import is_exact
from tests.helpers.models import block_heads, heads
from tests.helpers.models.quantized import Source, mixed, modelslim
from tests.helpers.processes import ROOT
from tests.helpers.routing import WORKER

DEMO_HEAD = "examples/smollm2-135m-eagle3"
# `tests/ut/tools/dry_run/test_launches.py` runs the lines of these pages, which need many cards.
DRY_RUN_PAGES = ("deployment.md", "dry-run.md", "hybrid.md", "sparse.md")
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def launch_lines():
    for page in (page for page in PAGES if page.name not in DRY_RUN_PAGES):
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        for line in re.findall(r"vllm serve ([^`#\n]+)", text):
            if (words := shlex.split(line)) and words[0] != "...":
                yield shlex.join(words)


LINES = sorted(set(launch_lines()))


def with_tiny_models(zoo, line):
    """The target, and the line's words with only the paths of its models changed."""
    model, *words = shlex.split(line)
    at = words.index("--speculative-config") + 1 if "--speculative-config" in words else None
    spec = json.loads(words[at]) if at else {}
    method = spec.get("method")
    if method == "mtp":
        target, mtp = zoo.with_mtp("deepseek")
    else:
        target, mtp = (
            zoo.target(num_hidden_layers=2 if method in ("eagle", "draft_model", "ngram") else 4),
            None,
        )
    if "w8a8" in model.lower():
        target = modelslim(Source(zoo, target, mtp), mixed)
    if "model" in spec:
        make = {
            "eagle": heads.original_eagle,
            "eagle3": heads.specforge,
            "dflash": block_heads.z_lab,
            "dspark": block_heads.deepspec,
        }.get(method)
        words[at] = json.dumps(spec | {"model": (make(zoo, target) if make else target).path})
    if model.endswith((DEMO_HEAD, "/head")):  # vLLM lets a head name only a published target.
        spec = drafted_by(heads.speculators(zoo, target), 3, "eagle3")
        words += ["--speculative-config", json.dumps(spec)]
    return target, ["--model", target.path, *words]


def test_the_lines_are_found():
    assert DEMO_HEAD in LINES
    for method in ("eagle", "eagle3", "mtp", "draft_model", "ngram"):
        assert any(f'"method": "{method}"' in line for line in LINES)


def cases():
    """The rig is slow, so it takes one line here and the README's in `test_defaults.py`."""
    if DEVICE != "npu-sim":
        slow = pytest.mark.slow  # A block drafter's large K makes its graphs slow to capture.
        return [pytest.param(x, marks=slow) if re.search("dflash|dspark", x) else x for x in LINES]
    return [pytest.param(x, marks=pytest.mark.slow) for x in LINES if "DeepSeek-V3-w8a8" in x]


@pytest.mark.parametrize("line", cases())
def test_a_documented_line_serves(zoo, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # One line writes files.
    target, words = with_tiny_models(zoo, line)
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(words)
    arguments = AsyncEngineArgs.from_cli_args(parsed)
    arguments.worker_cls = WORKER
    core = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
    try:
        (prompt,), outputs = prompts_of(9), {}
        for name, temperature in ("greedy", 0), ("sampled", 1):
            params = SamplingParams(temperature=temperature, max_tokens=8, ignore_eos=True)
            core.add_request(name, TokensPrompt(prompt_token_ids=prompt), params)
        while core.has_unfinished_requests():
            outputs |= {each.request_id: list(each.outputs[0].token_ids) for each in core.step()}
        (stats,) = core.collective_rpc("graph_stats")
    finally:
        core.engine_core.shutdown()
    assert len(outputs["greedy"]) == len(outputs["sampled"]) == 8
    assert_greedy(target, [prompt], [outputs["greedy"]], is_exact(core.vllm_config))
    assert stats["replays"] == stats["decode_steps"] > 0


@pytest.mark.parametrize(
    "key", ["disable_padded_drafter_batch", "disable_by_batch_size", "speculative_token_tree"]
)
def test_the_keys_that_the_docs_call_dropped_are_so(key):
    assert f"`{key}`" in (ROOT / "docs/from-vllm-ascend.md").read_text(encoding="utf-8")
    assert key not in {field.name for field in fields(SpeculativeConfig)}
