"""Random requests for the property test and the soak."""

import string

from tests.e2e.engine import EXACT
from tests.models.targets import EOS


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
        extras += [{"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}] * EXACT
    for extra in rng.sample(extras, rng.choice([0, 0, 1, 3])):
        options |= extra
    return options


def assert_right_length(prompt, output, params, max_len):
    stops = [token in (EOS, *params.stop_token_ids) for token in output]
    assert not any(stops[:-1])
    assert stops[-1] or len(output) == min(params.max_tokens, max_len - len(prompt))
