"""Start in-process engines, run prompts, and judge the tokens."""

import gc
import os
import random
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.inputs import TokensPrompt

from tests.helpers.margins import DTYPE, EXACT, HALF_MARGIN, assert_no_gaps, gaps_to_best, is_exact
from tests.helpers.models.targets import EOS
from tests.helpers.routing import WORKER, as_the_engine_routed, forget_routings, has_experts
from tests.helpers.steps import assert_acceptance_is_due, record_steps

DEVICE = os.environ["TEST_DEVICE"]
EXACT_BY_DEFAULT = DEVICE == "cpu"  # `--dtype auto` is float32 there, and nowhere else.
BLOCK = 128 if "npu" in DEVICE else 32
WITH_MTP = ("qwen3_5_moe", "deepseek", "glm4_moe", "glm5")
# For a test that judges acceptance where it cannot see what lookup did, or compares two engines.
NO_LOOKUP = {"additional_config": {"npu_spec": {"lookup": False}}}
VARIANTS = 4 if "npu" in DEVICE else 3  # graphs for each size and K, with a tiny vocabulary


def drafted_by(checkpoint, k, method="draft_model", **more):
    return {"method": method, "model": checkpoint.path, "num_speculative_tokens": k, **more}


def with_good_drafter(zoo, family, k, **changes):
    """A target, and the config of a drafter that is often but not always right."""
    if family in WITH_MTP:
        target, _ = zoo.with_mtp(family, True, **changes)
        return target, {"method": "mtp", "num_speculative_tokens": k}
    return zoo.target(family, **changes), drafted_by(zoo.noisy(family, **changes), k)


def good_drafter_logits(zoo, family, **changes):
    """The reference of that drafter: (text, drafts) -> its logits before each draft."""
    if family in WITH_MTP:
        target, mtp = zoo.with_mtp(family, True, **changes)
        return partial(logits_along, partial(mtp.drafts, target.module))
    return partial(logits_of, zoo.noisy(family, **changes).module)


def engine(checkpoint, spec=None, batch_sizes=(2, 4), **options):
    width = 1 + (spec or {}).get("num_speculative_tokens", 0)
    defaults = dict(
        dtype=DTYPE,
        max_model_len=320,
        max_num_seqs=8,
        max_num_batched_tokens=320,
        kv_cache_memory_bytes=64 << 20,
        compilation_config={"cudagraph_capture_sizes": [width * size for size in batch_sizes]},
    )
    return default_engine(checkpoint, spec, **(defaults | options))


@contextmanager
def default_engine(checkpoint, spec=None, **options):
    """With vLLM's and the device's own dtype, limits, memory and graphs."""
    options = dict(disable_log_stats=False, use_tqdm_on_load=False) | options
    if has_experts(checkpoint):
        forget_routings()
        options.setdefault("worker_cls", WORKER)
    path = getattr(checkpoint, "path", checkpoint)
    # A full collection takes longer than a tiny engine's start, and only a profile needs one.
    profiles = not options.get("kv_cache_memory_bytes")
    gc.unfreeze() if profiles else gc.freeze()
    llm = LLM(path, speculative_config=spec and dict(spec), **options)
    llm.checkpoint, llm.exact = checkpoint, is_exact(llm.llm_engine.vllm_config)
    if spec and hasattr(llm.llm_engine.engine_core, "engine_core"):  # which runs in this process
        llm.steps = record_steps(llm)
    try:
        yield llm
    finally:
        with nullcontext() if profiles else mock.patch("gc.unfreeze"):
            llm.llm_engine.engine_core.shutdown()


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def stats_of(llm):
    return llm.collective_rpc("graph_stats")[0]


def prompts_of(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(EOS) for _ in range(length)] for length in lengths]


def greedy(max_tokens=16, **options):
    return SamplingParams(
        **({"temperature": 0, "ignore_eos": True} | options), max_tokens=max_tokens
    )


def run(llm, prompts, params=None):
    inputs = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
    return llm.generate(inputs, params or greedy(), use_tqdm=False)


def generate(llm, prompts, params=None):
    return [list(result.outputs[0].token_ids) for result in run(llm, prompts, params)]


def counters(llm):
    """Drafts verified and accepted so far, by position."""
    metrics, prefix = llm.get_metrics(), "vllm:spec_decode_num_"
    verified = [m.value for m in metrics if m.name == prefix + "verified_tokens_per_pos"]
    (accepted,) = (m.values for m in metrics if m.name == prefix + "accepted_tokens_per_pos")
    return verified, list(accepted)


@torch.no_grad()
def logits_of(module, prompt, output):
    """The reference's logits before each output token."""
    text = prompt + output[:-1]
    with as_the_engine_routed():
        return module(torch.tensor([text])).logits[0, len(prompt) - 1 :][: len(output)]


def prompt_without_ties(checkpoint, length=15):
    """One whose first greedy tokens are the same in any precision, so a head can learn them."""
    for seed in count():
        (prompt,), output = prompts_of(9, seed=seed), []
        while len(output) < length:
            values, ids = logits_of(checkpoint.module, prompt, [*output, 0])[-1].topk(2)
            if values[0] - values[1] < HALF_MARGIN:
                break
            output.append(int(ids[0]))
        else:
            return prompt


def logits_along(reference, text, drafts):
    """A head's logits before each draft, given those before it. `reference` is its `drafts`."""
    rows = []

    def follow(logits):
        rows.append(logits)
        return drafts[len(rows) - 1]

    with as_the_engine_routed():
        reference(text, len(drafts), follow)
    return torch.stack(rows)


def assert_best(logits, tokens, exact=EXACT):
    """Each token is the reference's choice. Ties are excused, and counted in a warning."""
    assert_no_gaps(gaps_to_best(logits, tokens), exact)


def assert_greedy(checkpoint, prompts, outputs, exact=EXACT):
    """So two texts that pass can part only where the reference has a near tie."""
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_best(logits_of(checkpoint.module, prompt, output), output, exact)


def assert_all_accepted(llm):
    """For a target that drafts for itself."""
    verified, accepted = counters(llm)
    assert min(verified) > 0
    if llm.exact:
        assert accepted == verified
    else:  # Verifying and drafting round differently, which may cost a draft at a near tie.
        rejections = [step for step in llm.steps if step.accepted < step.verified]
        assert sum(step.verified - step.accepted for step in rejections) == (
            sum(verified) - sum(accepted)
        )
        assert_acceptance_is_due(rejections, partial(logits_of, llm.checkpoint.module))
