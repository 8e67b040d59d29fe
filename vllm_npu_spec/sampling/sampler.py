"""The sampler: every option, at all positions of a step at once."""

from enum import IntEnum

from torch import Tensor
from vllm.config import VllmConfig

from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.sampling.bad_words import BadWords
from vllm_npu_spec.sampling.bias import Bias
from vllm_npu_spec.sampling.choice import Choice
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.grammar import Grammar
from vllm_npu_spec.sampling.logprobs import Logprobs, Scores
from vllm_npu_spec.sampling.min_tokens import MinTokens
from vllm_npu_spec.sampling.penalties import Penalties
from vllm_npu_spec.state.rows import Request


class Variant(IntEnum):
    """How much of the sampler a step runs: the most that any of its requests needs."""

    GREEDY = 0
    RANDOM = 1
    FULL = 2


class Sampler:
    def __init__(self, device: Device, config: VllmConfig, num_rows: int) -> None:
        model, vocab = config.model_config, config.model_config.get_vocab_size()
        seed = f"{model.seed}/{config.parallel_config.data_parallel_index}"
        self.choice = Choice(device, num_rows, vocab, seed)
        self.grammar = Grammar(device, num_rows, vocab, config.num_speculative_tokens)
        self.logprobs = Logprobs(device, num_rows, model)
        self.penalties = Penalties(device, num_rows, vocab)
        self._processors = (
            Bias(device, num_rows, vocab),
            BadWords(device, num_rows, vocab),
            MinTokens(device, num_rows, vocab),  # after the other bans, as it yields to them
            self.penalties,
        )

    def admit(self, request: Request) -> Variant:
        """Fill the request's row, and return the variant that it needs."""
        self.choice.admit(request)
        features = (self.grammar, self.logprobs, *self._processors)
        for feature in features:
            feature.admit(request)
        if any(feature.applies(request.params) for feature in features):
            return Variant.FULL
        return Variant.RANDOM if request.params.temperature else Variant.GREEDY

    def __call__(
        self, logits: Tensor, draws: Draws, variant: Variant
    ) -> tuple[Tensor, Scores | None]:
        """Return the tokens [N] int64 and, in the full variant, their logprobs."""
        if variant is Variant.GREEDY:
            return logits.argmax(-1), None
        if variant is Variant.RANDOM:
            return self.choice.draw(logits.float(), draws)[0], None
        logits = raw = self.grammar.apply(logits.float(), draws)
        for processor in self._processors:
            logits = processor.apply(logits, draws)
        tokens, logits = self.choice.draw(logits, draws)
        tokens = self.grammar.fail_dead_ends(tokens, logits, draws)
        reported = logits if self.logprobs.processed else raw
        return tokens, self.logprobs.of_draws(reported, tokens, draws.rows)
