"""Each field of `SamplingParams` is either honoured or refused."""

import copy
import math
from dataclasses import asdict

from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_npu_spec.adapter.hidden_states import StateFiles
from vllm_npu_spec.sampling.markers import ending_is_foreign

# Applied by the sampler, at every position of a step.
SAMPLER_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "min_tokens",
    "logprobs",
    "logprob_token_ids",
    "prompt_logprobs",
    "prompt_logprob_start",
    "structured_outputs",
    "thinking_token_budget",
}
# Applied by vLLM's scheduler and front end.
ENGINE_FIELDS = {
    "n",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "max_tokens",
    "repetition_detection",
    "skip_reading_prefix_cache",
    "flat_logprobs",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
    "output_kind",
    "output_text_buffer_length",
    "stream_interval",
    "skip_clone",
    "routed_experts_prompt_start",
    "extra_args",  # only those of `EXTRA_ARGS`
}
EXTRA_ARGS = {"kv_transfer_params"}  # Without a connector, vLLM ignores it with a warning.
# Keys of those parameters that only a peer with another protocol sends.
FOREIGN_TRANSFERS = {
    "remote_ptp_size": "These kv_transfer_params are from a prefiller that runs vllm-ascend, whose "
    "blocks this server cannot read. Run vllm-npu-spec on both sides.",
    "metaserver": "These kv_transfer_params are from vllm-ascend's layerwise proxy, and "
    "vllm-npu-spec sends whole prompts. Use its load_balance_proxy_server_example.py.",
}
# With the values that ask for nothing.
REFUSED_FIELDS: dict[str, tuple[object, ...]] = {
    "prompt_logprob_token_ids": (),
    "trace_decode_token_ids": (),
    "watermarking": (False,),
}
# The fields of a request that vLLM's beam search drops, with the value that asks for nothing.
DROPPED_BY_BEAM_SEARCH: dict[str, object] = {
    **dict.fromkeys(("logit_bias", "bad_words", "min_tokens", "stop", "stop_token_ids")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_detection")),
    **dict.fromkeys(("structured_outputs", "thinking_token_budget", "vllm_xargs")),
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
}


def beam_search_refusal(body: object) -> str | None:
    if isinstance(body, dict) and body.get("use_beam_search"):
        for name, idle in DROPPED_BY_BEAM_SEARCH.items():
            if body.get(name) and body[name] != idle:
                return f"Beam search cannot apply {name}. Send the request without one of the two."
    return None


def check_request(params: SamplingParams, config: VllmConfig | None = None) -> None:
    for name, idle in REFUSED_FIELDS.items():
        value = getattr(params, name)
        if value is not None and not any(value == harmless for harmless in idle):
            raise VLLMValidationError(
                f"vllm-npu-spec does not support {name}. Send the request without it.",
                parameter=name,
            )
    _check_extra_args(params.extra_args or {})
    _check_numbers(params)
    if config is None:
        return
    transfer = (params.extra_args or {}).get("kv_transfer_params") or {}
    if (files := StateFiles.of(config)) and (refusal := files.refusal(transfer)):
        raise VLLMValidationError(refusal, parameter="kv_transfer_params")
    if params.allowed_token_ids and params.bad_words:
        _check_a_token_remains(params, config.model_config)
    if params.thinking_token_budget is not None and ending_is_foreign(config):
        raise VLLMValidationError(
            "thinking_token_budget cannot be kept: the text that ends reasoning has a token "
            "outside the model's vocabulary. Start with another --reasoning-config.",
            parameter="thinking_token_budget",
        )


def _check_extra_args(extra: dict[str, object]) -> None:
    if unknown := [name for name in extra if name not in EXTRA_ARGS]:
        raise VLLMValidationError(
            f"vllm-npu-spec does not support extra_args (vllm_xargs) such as {unknown[0]!r}. "
            "Send the request without them.",
            parameter="extra_args",
        )
    if not isinstance(transfer := extra.get("kv_transfer_params"), dict | None):
        raise VLLMValidationError(
            "kv_transfer_params must be an object. Pass on the one that the prefill returned.",
            parameter="kv_transfer_params",
        )
    for key, refusal in FOREIGN_TRANSFERS.items():
        if key in (transfer or ()):
            raise VLLMValidationError(refusal, parameter="kv_transfer_params")


def _check_numbers(params: SamplingParams) -> None:
    """vLLM's own checks let these through."""
    values = {name: getattr(params, name) for name in SAMPLER_FIELDS | ENGINE_FIELDS}
    if params.repetition_detection:
        values |= asdict(params.repetition_detection)
    for name, value in values.items():
        if isinstance(value, int) and not -(2**63) <= value < 2**64:  # too wide for the engine
            raise VLLMValidationError(
                f"{name} does not fit in 64 bits. Send a smaller number.", parameter=name
            )
    if any(math.isnan(bias) for bias in (params.logit_bias or {}).values()):
        raise VLLMValidationError(
            "logit_bias has a value that is not a number. Remove it.", parameter="logit_bias"
        )


def _check_a_token_remains(params: SamplingParams, model: ModelConfig) -> None:
    """Refuse bad words that ban every allowed token, at the start or after some output."""
    if (tokenizer := cached_tokenizer_from_config(model)) is None:
        return
    tokenized = copy.copy(params)  # vLLM tokenizes the words only after this check.
    tokenized.update_from_tokenizer(tokenizer)
    allowed = set(params.allowed_token_ids)
    words = [tuple(word) for word in tokenized.bad_words_token_ids if allowed.issuperset(word)]
    bans: dict[tuple[int, ...], set[int]] = {}
    for word in words:
        bans.setdefault(word[:-1], set()).add(word[-1])

    def banned_after(output: tuple[int, ...]) -> set[int]:
        endings = (output[-n:] if n else () for n in lengths if n <= len(output))
        return set().union(*(bans.get(ending, ()) for ending in endings))

    lengths = {len(output) for output in bans}
    for output in bans:
        in_time = params.max_tokens is None or len(output) < params.max_tokens
        dead_end = in_time and banned_after(output) == allowed
        if dead_end and not any(t in banned_after(output[:i]) for i, t in enumerate(output)):
            when = f"after the tokens {list(output)}" if output else "from the start"
            raise VLLMValidationError(
                f"bad_words bans every one of allowed_token_ids {when}. Allow more tokens, or ban "
                "fewer words.",
                parameter="bad_words",
            )
