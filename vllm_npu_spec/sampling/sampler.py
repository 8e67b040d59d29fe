"""The sampler: every option, at all positions of a step at once."""

import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.ops.sampling import scale_and_cut
from vllm_npu_spec.sampling.bad_words import BadWords
from vllm_npu_spec.sampling.bias import Bias
from vllm_npu_spec.sampling.choice import Choice
from vllm_npu_spec.sampling.draws import Draws
from vllm_npu_spec.sampling.grammar import Grammar
from vllm_npu_spec.sampling.logprobs import Logprobs, Scores
from vllm_npu_spec.sampling.markers import can_end_thinking
from vllm_npu_spec.sampling.min_tokens import MinTokens
from vllm_npu_spec.sampling.penalties import Penalties
from vllm_npu_spec.sampling.thinking import ThinkingBudget
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.state.rows import Request

DRAWS_AT_A_TIME = 256  # bounds the copies of the logits


class Sampler:
    def __init__(self, device: Device, config: VllmConfig, num_rows: int) -> None:
        model, vocab = config.model_config, config.model_config.get_vocab_size()
        seed = f"{model.seed}/{config.parallel_config.data_parallel_index}"
        self.choice = Choice(device, num_rows, vocab, seed)
        self.grammar = Grammar(
            device,
            num_rows,
            Decisions.of(config).most_segments,
            vocab,
            config.num_speculative_tokens,
        )
        self.logprobs = Logprobs(device, num_rows, model)
        self.penalties = Penalties(device, num_rows, vocab)
        self.thinking: ThinkingBudget | None = None
        if can_end_thinking(config):
            self.thinking = ThinkingBudget(device, num_rows, config, self.grammar)
        self._processors: tuple[Bias | BadWords | MinTokens | Penalties | ThinkingBudget, ...] = (
            Bias(device, num_rows, vocab),
            BadWords(device, num_rows, vocab),
            MinTokens(device, num_rows, vocab),  # after the other bans, as it yields to them
            self.penalties,
            *([self.thinking] if self.thinking else []),  # last, as it overrules them all
        )

    def admit(self, request: Request) -> Variant:
        """Fill the request's row, and return the variant that it needs."""
        for feature in (self.choice, self.grammar, self.logprobs, *self._processors):
            feature.admit(request)
        variant = self.choice.needs(request.sampling_params)
        if self.logprobs.applies(request.sampling_params):
            variant |= Variant.LOGPROBS
        if any(each.applies(request.sampling_params) for each in (self.grammar, *self._processors)):
            variant |= Variant.PROCESSORS
        return variant

    def __call__(
        self, logits: Tensor, draws: Draws, variant: Variant
    ) -> tuple[Tensor, Scores | None]:
        """Return the tokens [N] int64 and, if the variant has them, their logprobs."""
        if variant is Variant.GREEDY or len(logits) <= DRAWS_AT_A_TIME:
            return self._sample(logits, draws, variant)
        parts = (slice(i, i + DRAWS_AT_A_TIME) for i in range(0, len(logits), DRAWS_AT_A_TIME))
        results = [self._sample(logits[part], draws.part(part), variant) for part in parts]
        scores = [each for _, each in results if each]
        joined = Scores(*map(torch.cat, zip(*scores, strict=True))) if scores else None
        return torch.cat([tokens for tokens, _ in results]), joined

    def commit(self, rows: Tensor, tokens: Tensor, kept: Tensor, following: Draws) -> None:
        """After acceptance, in a step with processors.

        `kept` [N] marks the draws that became output. `following` is each segment's next draw.
        """
        self.penalties.count(rows, tokens, kept)
        if self.thinking:
            self.thinking.commit(following)

    def _sample(
        self, logits: Tensor, draws: Draws, variant: Variant
    ) -> tuple[Tensor, Scores | None]:
        reported = logits
        if Variant.PROCESSORS in variant:
            logits = reported = self.grammar.apply(logits, draws)
            for processor in self._processors:
                logits = processor.apply(logits, draws)
        tokens, cutoffs = self.choice.draw(logits, draws, variant)
        if Variant.PROCESSORS in variant:
            tokens = self.grammar.fail_dead_ends(tokens, logits, draws)
        if Variant.LOGPROBS not in variant:
            return tokens, None
        if self.logprobs.processed:
            reported = scale_and_cut(logits, self.choice.settings(draws.rows), cutoffs)
        return tokens, self.logprobs.of_draws(reported, tokens, draws.rows)
