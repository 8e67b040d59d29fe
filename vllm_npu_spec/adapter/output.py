"""A launched step's result, which the host reads only when vLLM asks for it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from vllm import envs
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.utils import raise_if_nan_logits

from vllm_npu_spec.runner.prompt_logprobs import PromptLogprobs
from vllm_npu_spec.state.batch import Batch


@dataclass
class StepOutput(AsyncModelRunnerOutput):
    """Refers to no row, as the rows may belong to other requests by the time it is read."""

    batch: Batch
    request_ids: list[str]  # decodes, then prefills; the padding has none
    places: list[int]  # the last segment of each
    finishes_prompt: list[bool]  # for each prefill
    wait: Callable[[], list[np.ndarray]]  # for `Outcome.report`, and `Scores` if any were asked
    wait_for_nans: Callable[[], list[np.ndarray]] | None
    prompt_logprobs: dict[str, PromptLogprobs]
    graph_stat: CUDAGraphStat | None
    observe: Callable[[np.ndarray, np.ndarray], None]  # takes drafts verified and accepted

    def get_output(self) -> ModelRunnerOutput:
        report, *scores = self.wait()
        batch, num_prefills = self.batch, len(self.finishes_prompt)
        decodes, num_draws = len(self.request_ids) - num_prefills, batch.sampled.num_tokens
        ahead, drafted = np.split(report[num_draws:], [batch.size])
        self._check_slack(ahead)
        verified, accepted = drafted.reshape(2, batch.num_decodes)[:, :decodes]
        self.observe(verified, accepted)

        firsts, tokens = batch.sampled.host_starts, report[:num_draws].tolist()
        starts = [firsts[place] for place in self.places]
        counts = (accepted + 1).tolist() + self.finishes_prompt
        drafts = verified.tolist() + [0] * num_prefills
        prompts = {name: part.result() for name, part in self.prompt_logprobs.items()}
        return ModelRunnerOutput(
            req_ids=self.request_ids,
            sampled_token_ids=[tokens[i : i + n] for i, n in zip(starts, counts, strict=True)],
            logprobs=LogprobsLists(*scores, starts) if scores else None,
            prompt_logprobs_dict={name: part for name, part in prompts.items() if part is not None},
            num_nans_in_logits=self._count_nans(starts, counts),
            cudagraph_stats=self.graph_stat,
            num_drafted_tokens_per_req=drafts,
            num_verified_tokens_per_req=drafts,
        )

    def _check_slack(self, ahead: np.ndarray) -> None:
        """Attention that takes its lengths from the host would have seen the wrong keys."""
        if wrong := [int(n) for n in ahead if not 0 <= n <= self.batch.slack]:
            raise RuntimeError(
                f"The scheduler's length of a request was {wrong[0]} tokens ahead of the device's, "
                f"outside the slack of 0 to {self.batch.slack} that the step was built for. Report "
                "this as a bug of vllm-npu-spec, and meanwhile start with --no-async-scheduling."
            )

    def _count_nans(self, starts: list[int], counts: list[int]) -> dict[str, int] | None:
        """For each request, the NaN logits behind the tokens that it emits."""
        if self.wait_for_nans is None:
            return None
        (nans,) = self.wait_for_nans()
        draws = zip(self.request_ids, starts, counts, strict=True)
        found = {name: int(nans[first : first + count].sum()) for name, first, count in draws}
        if envs.VLLM_RAISE_ON_LOGIT_NANS:
            raise_if_nan_logits(found)
        return found

    def get_kv_connector_output(self) -> None:
        """With a connector, `OutputWithTransfers` wraps this output."""
