"""What trainers do to an engine, and whether it then serves their weights."""

from pathlib import Path

from safetensors.torch import load_file

from tests.helpers.engine import assert_greedy, generate, greedy, prompts_of, run, stats_of
from tests.helpers.models.hybrid import HYBRIDS, make_hybrid, randomise_hybrid
from tests.helpers.oracle import assert_sampled

PROMPTS = prompts_of(3, 140)  # The long one leaves a block in the prefix cache.
MTP = {"method": "mtp", "num_speculative_tokens": 2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def two_targets(zoo, family):
    if family in HYBRIDS:
        return [zoo.save(randomise_hybrid(make_hybrid(family), seed)) for seed in (0, 1)]
    return [zoo.target(family, seed=seed) for seed in (0, 1)]


def stored(checkpoint):
    files = sorted(Path(checkpoint.path).glob("*.safetensors"))
    return {name: x for file in files for name, x in load_file(file).items()}


def load_each(worker, tensors, drafter=False):
    """As TRL does: one call for each tensor."""
    model = worker.model_runner.drafter.model if drafter else worker.model_runner.model
    for item in tensors.items():
        model.load_weights([item])


def send(llm, tensors, **options):
    llm.collective_rpc(load_each, args=(tensors,), kwargs=options)


def assert_serves(llm, checkpoint):
    outputs = [result.outputs[0] for result in run(llm, PROMPTS, greedy(8))]
    assert [output.stop_reason for output in outputs] == [None, None], outputs[0].stop_reason
    assert_greedy(checkpoint, PROMPTS, [list(output.token_ids) for output in outputs], llm.exact)
    sampling = greedy(8, temperature=1.0, seed=3)
    (sampled,) = generate(llm, PROMPTS[1:], sampling)
    assert_sampled(checkpoint, PROMPTS[1], sampled, sampling, exact=llm.exact)
    stats = stats_of(llm)
    assert stats["replays"] == stats["decode_steps"] > 0


def assert_refuses(llm, words):
    for result in run(llm, PROMPTS, greedy(8, prompt_logprobs=0)):
        assert result.outputs[0].finish_reason == "error" and not result.outputs[0].token_ids
        assert words in result.outputs[0].stop_reason, result.outputs[0].stop_reason
