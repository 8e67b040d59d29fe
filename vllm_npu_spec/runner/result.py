"""A launched step's result, which the host reads only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_npu_spec.runner.kinds import StepKind
from vllm_npu_spec.runner.prompt_logprobs import PromptLogprobs
from vllm_npu_spec.state.batch import Batch


class Emitted(NamedTuple):
    """Each list has an entry for each request."""

    tokens: list[list[int]]  # none in the middle of a prompt
    first_draws: list[int]  # the row of `scores` that goes with its first token
    verified: list[int]  # drafts
    copied: int  # of all accepted drafts, those that lookup put in place of the drafter's
    scores: list[np.ndarray]  # the fields of `Scores`, if a request asked for logprobs
    nans: list[int] | None  # the NaN logits behind its tokens, if they are counted


@dataclass(frozen=True)
class StepResult:
    """Refers to no row, as the rows may belong to other requests by the time it is read."""

    batch: Batch
    kind: StepKind
    scheduled_tokens: int
    request_ids: list[str]  # decodes, then prefills; the padding has none
    last_segments: list[int]  # of each of them
    finishes_prompt: list[bool]  # for each prefill
    wait: Callable[[], list[np.ndarray]]  # for `Outcome.report`, and `Scores` if any were asked
    wait_for_nans: Callable[[], list[np.ndarray]] | None
    wait_for_routes: Callable[[], list[np.ndarray]] | None
    chunks: list[int]  # the tokens of each prefill
    start_bounds: list[int]  # of each request
    prompt_logprobs: dict[str, PromptLogprobs]
    observe: Callable[[np.ndarray, np.ndarray, int], None]  # drafts verified, accepted and copied

    def read(self) -> Emitted:
        """Waits for the device."""
        report, *scores = self.wait()
        batch, num_prefills = self.batch, len(self.chunks)
        drawn, ahead, verified, accepted, copied = self._split(report)
        self._check_slack(ahead)
        self.observe(verified, accepted, int(copied.sum()))

        firsts = [batch.sampled.host_starts[segment] for segment in self.last_segments]
        counts = (accepted + 1).tolist() + self.finishes_prompt
        draws = [slice(first, first + count) for first, count in zip(firsts, counts, strict=True)]
        tokens, nans = drawn.tolist(), self.wait_for_nans() if self.wait_for_nans else None
        return Emitted(
            tokens=[tokens[part] for part in draws],
            first_draws=firsts,
            verified=verified.tolist() + [0] * num_prefills,
            copied=int(copied.sum()),
            scores=scores,
            nans=[int(nans[0][part].sum()) for part in draws] if nans else None,
        )

    def routes(self) -> list[tuple[int, np.ndarray]]:
        """For each request: a position, and from there the experts of each token that stands."""
        assert self.wait_for_routes
        (routes,), (_, ahead, _, accepted, _) = self.wait_for_routes(), self._split(self.wait()[0])
        first_segments = [0, *(last + 1 for last in self.last_segments[:-1])]
        counts, starts = (accepted + 1).tolist() + self.chunks, self.batch.layout.host_starts
        return [
            (bound - int(ahead[segment]), routes[starts[segment] :][:count])
            for bound, segment, count in zip(self.start_bounds, first_segments, counts, strict=True)
        ]

    def _split(self, report: np.ndarray) -> tuple[np.ndarray, ...]:
        batch, decodes = self.batch, len(self.request_ids) - len(self.chunks)
        sizes = batch.sampled.num_tokens, batch.size, 2 * batch.num_decodes
        drawn, ahead, drafts, copied = np.split(report, np.cumsum(sizes))
        return drawn, ahead, *drafts.reshape(2, batch.num_decodes)[:, :decodes], copied

    def _check_slack(self, ahead: np.ndarray) -> None:
        """Attention that takes its lengths from the host would have seen the wrong keys."""
        if wrong := [n for n in ahead.tolist() if not 0 <= n <= self.batch.slack]:
            raise RuntimeError(
                f"The scheduler's length of a request was {wrong[0]} tokens ahead of the device's, "
                f"outside the slack of 0 to {self.batch.slack} that the step was built for. Report "
                "this as a bug of vllm-npu-spec, and meanwhile start with --no-async-scheduling."
            )
