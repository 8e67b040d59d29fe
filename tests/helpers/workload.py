"""Random requests for the property test and the soak."""

import string

from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams

from tests.helpers.models.targets import EOS, EXTRA_TOKEN, VOCAB

INF, NAN = float("inf"), float("nan")
INTEGERS = [-(10**30), -2, -1, 0, 1, VOCAB, 2**31, 2**63, 2**64 - 1, 10**30]
FLOATS = [-INF, -2.0, 0.0, 5e-324, 1e-46, 1e-20, 1 - 1e-16, 1.0, 2.0, 1e20, 1e39, INF, NAN]
TOKEN_LISTS = [[], [0], [EOS], [9, 10], [9] * 100, [VOCAB - 1], [VOCAB], [-1], [10**30]]
# Of every field that is not a switch. Token 64 is "a".
EXTREMES = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), FLOATS),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), FLOATS),
    **dict.fromkeys(("top_k", "seed", "min_tokens", "max_tokens", "stream_interval"), INTEGERS),
    **dict.fromkeys(("logprobs", "prompt_logprobs", "prompt_logprob_start"), INTEGERS),
    **dict.fromkeys(("logprob_token_ids", "stop_token_ids"), TOKEN_LISTS),
    **dict.fromkeys(("thinking_token_budget", "routed_experts_prompt_start"), INTEGERS),
    "extra_args": [{}, {"other": 1}, *({"kv_transfer_params": x} for x in ({}, "x", {"a": [1]}))],
    "n": [-1, 0, 2, 10**30],
    "allowed_token_ids": [*TOKEN_LISTS, [64], [64, 65], [64, EOS]],
    "logit_bias": [{7: x, 9: -x} for x in FLOATS] + [{token: 1.0} for token in INTEGERS],
    "bad_words": [["a"], ["aa", "ab"], [EXTRA_TOKEN], ["a" + EXTRA_TOKEN], ["a" * 10**4], [" "]],
    "stop": [[""], ["a" * 10**4], [EXTRA_TOKEN], ["\0"]],
    "repetition_detection": [RepetitionDetectionParams(n, 1, n + 1) for n in (1, 2**62, 10**30)],
    "structured_outputs": [StructuredOutputsParams(regex=r) for r in ("[!-#]{4}", "a{3}", "(")],
}


def random_prompt(rng, longest):
    """Often a prefix of one of two fixed texts, so that the prefix cache gets hits."""
    length = rng.choice([rng.randint(1, 9), rng.randint(1, longest), longest - rng.randrange(9)])
    shared, stride = rng.choice([0, rng.randint(0, length), length]), rng.choice([3, 7])
    return [i * i * stride % EOS if i < shared else rng.randrange(EOS) for i in range(length)]


def random_options(rng):
    options = {"max_tokens": rng.randint(1, 24), "temperature": 0.0}
    extras = [
        {"repetition_penalty": 1.3},
        {"frequency_penalty": 0.5, "presence_penalty": -0.5},
        {"logit_bias": {rng.randrange(EOS): 5.0}},
        {"allowed_token_ids": rng.sample(range(EOS), 30)},
        {"bad_words": rng.sample(string.ascii_letters, 20)},
        {"min_tokens": options["max_tokens"] // 2, "stop_token_ids": rng.sample(range(EOS), 30)},
        {"logprobs": 2},
    ]
    if rng.random() < 0.4:
        options |= {"temperature": rng.choice([1.0, 1.4]), "seed": rng.getrandbits(62)}
        extras += [{"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}]
    for extra in rng.sample(extras, rng.choice([0, 0, 1, 3])):
        options |= extra
    return options


def assert_right_length(prompt, output, params, max_len):
    stops = [token in (EOS, *params.stop_token_ids) for token in output]
    assert not any(stops[:-1])
    assert stops[-1] or len(output) == min(params.max_tokens, max_len - len(prompt))
