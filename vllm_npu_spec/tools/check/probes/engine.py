"""A whole engine on a generated model, whose drafter is the same model with a little noise.

Half precision may settle a near tie either way, and the texts then part. So each run is held
against transformers on its own text, and the two runs against each other where that is exact.
"""

import copy
import tempfile
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM
from vllm import LLM, SamplingParams

from vllm_npu_spec.devices.accelerator import CardInUse
from vllm_npu_spec.proof.compare import DEVICE, DTYPE, EXACT
from vllm_npu_spec.proof.errors import NotApplicable

K, VOCAB, NEW_TOKENS = 3, 259, 40
PROMPT_LENS = (3, 40, 110)  # three in a graph for four; the last grows into a new block
MARGIN = 1e-3 if EXACT else 0.35  # in logits, whose standard deviation is 3
ACCEPTANCE_MARGIN = 0.12
MAX_LEN = 256
SMALL = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": MAX_LEN,
    "kv_cache_memory_bytes": 16 << 20,
    "enable_prefix_caching": False,
}
TUNING: dict[str, dict[str, Any]] = {
    "eager": {**SMALL, "enforce_eager": True},
    "graph": {**SMALL, "compilation_config": {"cudagraph_capture_sizes": [4 * (K + 1)]}},
    "defaults": {},
}


class Run(NamedTuple):
    outputs: list[list[int]]
    acceptance: float
    stats: dict[str, Any]


@cache
def _models() -> tuple[LlamaForCausalLM, LlamaForCausalLM, list[list[int]]]:
    """The target, the drafter and the prompts."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64, "vocab_size": VOCAB}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **counts, max_position_embeddings=MAX_LEN)
    target = LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, weight in target.named_parameters():
        if weight.dim() > 1:  # large enough that every layer changes the next token
            scale = weight.shape[1] ** -0.5 * (3 if "lm_head" in name else 1)
            weight.copy_((torch.randn_like(weight) * scale).bfloat16())
    drafter = copy.deepcopy(target)
    head = drafter.lm_head.weight
    head.copy_((head + 0.2 * head.std() * torch.randn_like(head)).bfloat16())
    return target, drafter, [torch.randint(VOCAB, (n,)).tolist() for n in PROMPT_LENS]


@cache
def _run(tuning: Literal["eager", "graph", "defaults"]) -> Run:
    target, drafter, prompts = _models()
    DEVICE.release_graphs()
    with tempfile.TemporaryDirectory() as folder:
        target.save_pretrained(f"{folder}/target")
        drafter.save_pretrained(f"{folder}/drafter")
        spec = {"method": "draft_model", "model": f"{folder}/drafter", "num_speculative_tokens": K}
        llm = LLM(
            f"{folder}/target",
            speculative_config=spec,
            dtype=DTYPE,
            skip_tokenizer_init=True,
            disable_log_stats=False,
            **TUNING[tuning],
        )
    try:
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        accepted, drafts = (
            metrics[f"vllm:spec_decode_num_{name}"].value for name in ("accepted_tokens", "drafts")
        )
        outputs = [list(result.outputs[0].token_ids) for result in results]
        return Run(outputs, accepted / max(1, K * drafts), llm.collective_rpc("graph_stats")[0])
    finally:
        llm.llm_engine.engine_core.shutdown()


def _logits(model: LlamaForCausalLM, prompt: list[int], output: list[int]) -> Tensor:
    return model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]


def _judge(run: Run) -> str:
    target, drafter, prompts = _models()
    accepted = drafts = 0
    for prompt, output in zip(prompts, run.outputs, strict=True):
        logits, tokens = _logits(target, prompt, output), torch.tensor(output)
        gaps = logits.amax(-1) - logits.gather(1, tokens[:, None])[:, 0]
        if len(output) != NEW_TOKENS or gaps.max() > MARGIN:
            raise AssertionError(
                f"Token {int(gaps.argmax())} of {len(output)} is {float(gaps.max()):.2f} below "
                f"transformers' best logit, where {MARGIN:g} is allowed."
            )
        hits, at = (_logits(drafter, prompt, output).argmax(-1) == tokens).tolist(), 1
        while at < len(output):
            streak = [*hits[at : at + K], False].index(False)
            accepted, drafts, at = accepted + streak, drafts + 1, at + streak + 1
    due = accepted / (K * drafts)
    if abs(run.acceptance - due) > ACCEPTANCE_MARGIN:
        raise AssertionError(
            f"{run.acceptance:.0%} of drafts were accepted, and {due:.0%} are due."
        )
    return f"{run.acceptance:.0%} accepted, {due:.0%} due"


def eager() -> str:
    return _judge(_run("eager"))


def _judge_graphs(run: Run) -> str:
    replays, steps = run.stats["replays"], run.stats["decode_steps"]
    if not 0 < replays == steps:
        raise AssertionError(f"{steps} decode steps took {replays} replays.")
    return _judge(run)


def graph() -> str:
    run, plain = _run("graph"), _run("eager")
    remark, same = _judge_graphs(run), run.outputs == plain.outputs
    allowed = 0 if EXACT else ACCEPTANCE_MARGIN
    if same and abs(run.acceptance - plain.acceptance) > allowed:
        raise AssertionError(f"Acceptance is {run.acceptance:.0%}; eager, {plain.acceptance:.0%}.")
    if EXACT and not same:
        raise AssertionError("The tokens differ from those of eager mode.")
    return f"{remark}, {'same tokens' if same else 'parts at a tie'}"


def defaults() -> str:
    """As a first launch line does, this profiles memory and captures every default graph."""
    try:
        run = _run("defaults")
    except CardInUse as error:
        raise NotApplicable("other processes hold too much of this card") from error
    return f"{_judge_graphs(run)}, {run.stats['graphs']} graphs"
