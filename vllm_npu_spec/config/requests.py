"""Each field of `SamplingParams` is either honoured or refused."""

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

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
}
# With the values that ask for nothing.
REFUSED_FIELDS: dict[str, tuple[object, ...]] = {
    "prompt_logprob_token_ids": (),
    "thinking_token_budget": (),
    "trace_decode_token_ids": (),
    "routed_experts_prompt_start": (0,),
    "watermarking": (False,),
    "extra_args": ({},),
}


def check_request(params: SamplingParams) -> None:
    for name, idle in REFUSED_FIELDS.items():
        value = getattr(params, name)
        if value is not None and not any(value == harmless for harmless in idle):
            raise VLLMValidationError(
                f"vllm-npu-spec does not support {name}. Send the request without it.",
                parameter=name,
            )
