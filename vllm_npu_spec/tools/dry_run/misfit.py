"""For a line that does not fit on its card: the memory that it needs, and the flag that helps."""

import copy
import math
from argparse import Namespace

from vllm_npu_spec.tools.dry_run.engine import dry_run
from vllm_npu_spec.tools.dry_run.holders import EXPERTS, REQUESTS, WEIGHTS
from vllm_npu_spec.tools.dry_run.text import GIB
from vllm_npu_spec.tools.sim.errors import OutOfMemoryError

BOUNDLESS_GIB, TRIAL_CACHE_GIB = 1 << 14, 1024
MEMORY_WORDS = "No memory is left", "KV cache is needed", "does not fit beside"


def is_about_memory(error: Exception) -> bool:
    return isinstance(error, OutOfMemoryError) or any(word in str(error) for word in MEMORY_WORDS)


def explain(options: Namespace) -> str:
    """From a second run, on a card that is large enough."""
    roomy = copy.copy(options)
    roomy.card_gib, roomy.batch, roomy.context = BOUNDLESS_GIB, 1, None
    roomy.line = [*options.line, "--kv-cache-memory-bytes", str(TRIAL_CACHE_GIB * GIB)]
    report = dry_run(roomy)
    memory, card = report["memory"], options.card_gib * GIB
    split, cache = memory["split"], memory["split"]["KV cache"]
    weights = split.get(EXPERTS, 0) + split[WEIGHTS]
    fixed, a_token = max(memory["peaks"].values()) - cache, cache / memory["cache_tokens"]
    request, allowed = a_token * report["max_model_len"], card * memory["share"]
    if weights >= allowed:
        times = 1 << math.ceil(math.log2((fixed + request) / allowed))
        fix = f"Spread it over {times} times as many cards, with --tensor-parallel-size"
        fix += " and --enable-expert-parallel" * (EXPERTS in split) + ", or quantize it"
    elif (tokens := int((allowed - fixed) / a_token) // 1024 * 1024) > 0:
        fix = f"Lower --max-model-len to about {min(tokens, report['max_model_len'] // 2)}"
    else:
        is_state = split.get(REQUESTS, 0) > (fixed - weights) / 2
        fix = "Lower --max-num-seqs" if is_state else "Lower --max-num-batched-tokens"
        fix += ", or raise --tensor-parallel-size"
    return (
        f"It needs at least {(fixed + request) / GIB:.1f} GiB on each card, and may use "
        f"{allowed / GIB:.1f} of {options.card_gib:g}: {weights / GIB:.1f} for weights, "
        f"{(fixed - weights) / GIB:.1f} for request state, graphs and activations, and "
        f"{request / GIB:.1f} for one request of {report['max_model_len']} tokens. {fix}."
    )
