"""How many tokens a step makes, with real models. These are counts, so a busy host does no harm.

python benchmarks/drafts.py noise | head | lookup | strong | window
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vllm_npu_spec.tools.bench.command import ENVIRONMENT
from vllm_npu_spec.tools.bench.prompts import chat_prompts

HEAD = Path(__file__).parents[1] / "examples/smollm2-135m-eagle3"
SMALL, MIDDLE, LARGE = (f"HuggingFaceTB/SmolLM2-{x}-Instruct" for x in ("135M", "360M", "1.7B"))
CHAT, COPYING, RANGE = (
    json.loads((HEAD / f"{name}_prompts.json").read_text(encoding="utf-8"))
    for name in ("eval", "copy", "range")
)


@contextmanager
def start(target: str, k: int = 3, **settings: Any) -> Iterator[Any]:
    """The small model is drafted by the demo head, and drafts for the others."""
    from vllm import LLM

    method, model = ("eagle3", str(HEAD)) if target == SMALL else ("draft_model", SMALL)
    llm = LLM(
        target,
        speculative_config={"method": method, "model": model, "num_speculative_tokens": k},
        additional_config={"npu_spec": settings},
        max_model_len=4096 if target == SMALL else 512,
        max_num_seqs=8,
        enforce_eager=True,
        disable_log_stats=False,
    )
    yield llm
    llm.llm_engine.engine_core.shutdown()


def tokens_a_step(llm: Any, texts: list[Any], temperature: float = 0, most: int = 64) -> float:
    """Over up to `most` tokens for each text, each with its own seed."""
    from vllm import SamplingParams

    def totals() -> list[float]:
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        return [metrics[f"vllm:spec_decode_num_{x}"].value for x in ("accepted_tokens", "drafts")]

    prompts = chat_prompts(SMALL, texts)
    seeds = range(len(prompts))
    params = [SamplingParams(temperature=temperature, seed=i, max_tokens=most) for i in seeds]
    before = totals()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    accepted, steps = (now - then for now, then in zip(totals(), before, strict=True))
    return 1 + accepted / steps


def noise() -> Iterator[str]:
    """The drafter alone, whose drafts are the argmax and then share the noise."""
    from vllm_npu_spec.spec_decode.proposer import Drafting

    for target, temperatures in ((MIDDLE, [1.0]), (SMALL, [1.0, 0.6])):
        with start(target, lookup=False) as llm:
            for temperature in temperatures:
                with patch.object(Drafting, "draw", None):
                    argmax = tokens_a_step(llm, CHAT, temperature)
                shared = tokens_a_step(llm, CHAT, temperature)
                yield f"{target} at {temperature}: {argmax:.2f} argmax, {shared:.2f} shared"


def head() -> Iterator[str]:
    """The demo head alone, on kinds of text that it was not trained on."""
    with start(SMALL, lookup=False, draft_window=0) as llm:
        for kind, texts in ({"English": CHAT[:4]} | RANGE).items():
            lengths = sorted(map(len, chat_prompts(SMALL, texts)))
            yield f"{kind}, {lengths[0]} to {lengths[-1]} tokens: {tokens_a_step(llm, texts):.2f}"


def with_and_without(
    target: str, k: int, temperatures: list[float], prompts: slice, most: int
) -> Iterator[str]:
    """Each engine starts with nothing learned, and gets the chats first."""
    for lookup in (True, False):
        with start(target, k, lookup=lookup) as llm:
            for temperature in temperatures:
                for kind, texts in (("chat", CHAT), ("copying", COPYING)):
                    made = tokens_a_step(llm, texts[prompts], temperature, most)
                    yield f"K={k}, lookup {lookup}, temperature {temperature}, {kind}: {made:.3f}"


def lookup() -> Iterator[str]:
    yield from with_and_without(SMALL, 3, [0, 1], slice(None), 128)
    yield from with_and_without(SMALL, 7, [0], slice(None), 128)


def strong() -> Iterator[str]:
    for target in (MIDDLE, LARGE):
        yield target
        yield from with_and_without(target, 3, [0, 1], slice(None, None, 3), 64)


def window() -> Iterator[str]:
    """The head alone, on 16 chat questions that each follow the same earlier turns."""
    documents = RANGE["long technical prose"] + RANGE["long code"]
    for setting in (0, None):
        with start(SMALL, lookup=False, draft_window=setting) as llm:
            for turns in (0, 2, 5):
                texts = [x for text in documents[:turns] for x in (text, "I have read it.")]
                roles = cycle(["user", "assistant"])
                history = [{"role": next(roles), "content": text} for text in texts]
                chats = [
                    {"messages": [*history, {"role": "user", "content": question}]}
                    for question in CHAT[:16]
                ]
                length = len(chat_prompts(SMALL, chats[:1])[0])
                yield f"draft_window {setting}, {length} tokens: {tokens_a_step(llm, chats):.2f}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (noise, head, lookup, strong, window)}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    for line in parts[sys.argv[1]]():
        print(line, flush=True)
