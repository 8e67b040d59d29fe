"""Start in-process engines, run prompts, and judge the tokens."""

import os
import random
import warnings
from contextlib import contextmanager

import torch
from vllm import LLM, SamplingParams
from vllm.inputs import TokensPrompt

from tests.models.targets import EOS
from vllm_npu_spec.cli.shutdown import shut_down

DEVICE = os.environ["TEST_DEVICE"]
DTYPE = os.environ.get("TEST_DTYPE", "float32")
EXACT = DTYPE == "float32"
TIE = 1e-4
HALF_MARGIN = 0.35  # in logits, whose standard deviation is about 3 in the tiny models
BLOCK = 128 if "npu" in DEVICE else 32


def drafted_by(checkpoint, k, method="draft_model", **more):
    return {"method": method, "model": checkpoint.path, "num_speculative_tokens": k, **more}


def with_good_drafter(zoo, family, k):
    """A target, and the config of a drafter that is often but not always right."""
    if family in ("deepseek", "glm4_moe"):
        return zoo.with_mtp(family, True)[0], {"method": "mtp", "num_speculative_tokens": k}
    return zoo.target(family), drafted_by(zoo.noisy(family), k)


@contextmanager
def engine(checkpoint, spec=None, batch_sizes=(2, 4), **options):
    width = 1 + (spec or {}).get("num_speculative_tokens", 0)
    defaults = dict(
        dtype=DTYPE,
        max_model_len=320,
        max_num_seqs=8,
        max_num_batched_tokens=320,
        kv_cache_memory_bytes=64 << 20,
        compilation_config={"cudagraph_capture_sizes": [width * size for size in batch_sizes]},
        disable_log_stats=False,
        use_tqdm_on_load=False,
    )
    path = getattr(checkpoint, "path", checkpoint)
    llm = LLM(path, speculative_config=spec and dict(spec), **(defaults | options))
    try:
        yield llm
    finally:
        shut_down(llm)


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
    return module(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]


def assert_best(logits, tokens, exact=EXACT):
    """Each token is the reference's choice. Ties are excused, and counted in a warning."""
    gaps = logits.amax(-1) - logits.gather(1, torch.tensor(tokens)[:, None])[:, 0]
    margin = TIE if exact else HALF_MARGIN
    assert gaps.max() < margin, (
        f"token {int(gaps.argmax())} is {float(gaps.max()):.4f} below the best"
    )
    if exact and gaps.any():
        warnings.warn(f"excused {int(gaps.count_nonzero())} tied tokens", stacklevel=2)


def assert_greedy(checkpoint, prompts, outputs, exact=EXACT):
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_best(logits_of(checkpoint.module, prompt, output), output, exact)


def assert_all_accepted(llm):
    verified, accepted = counters(llm)
    assert min(verified) > 0
    if EXACT:
        assert accepted == verified
    else:  # Verifying and drafting round differently.
        assert sum(accepted) > 0.8 * sum(verified)
