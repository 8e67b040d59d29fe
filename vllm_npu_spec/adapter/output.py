"""A step's result in the form that vLLM reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.outputs import RequestError
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)
from vllm.v1.worker.utils import raise_if_nan_logits

from vllm_npu_spec.adapter.new_weights import NotedOutput
from vllm_npu_spec.runner.kinds import COPIED
from vllm_npu_spec.runner.result import StepResult


@dataclass
class StepOutput(AsyncModelRunnerOutput):
    result: StepResult
    is_first_on_new_weights: bool
    errors: dict[str, RequestError]
    read_routes: Callable[[], Any] | None
    writers: dict[str, Callable[[], None]]  # of each finished prompt's hidden states

    def get_output(self) -> ModelRunnerOutput:
        result = self.result
        emitted, nans = result.read(), None
        if emitted.nans is not None:
            nans = dict(zip(result.request_ids, emitted.nans, strict=True))
            if envs.VLLM_RAISE_ON_LOGIT_NANS:
                raise_if_nan_logits(nans)
        prompts = {name: part.result() for name, part in result.prompt_logprobs.items()}
        padded = result.batch.layout.num_tokens
        real = min(result.scheduled_tokens, padded)
        mode = result.kind.value + (f"{COPIED}{emitted.copied}" if emitted.copied else "")
        output = NotedOutput(
            req_ids=result.request_ids,
            sampled_token_ids=emitted.tokens,
            logprobs=LogprobsLists(*emitted.scores, emitted.first_draws)
            if emitted.scores
            else None,
            prompt_logprobs_dict={name: LogprobsTensors(*x) for name, x in prompts.items() if x},
            num_nans_in_logits=nans,
            cudagraph_stats=CUDAGraphStat(real, padded, padded - real, mode),
            num_drafted_tokens_per_req=emitted.verified,
            num_verified_tokens_per_req=emitted.verified,
            aux_output_connector_output=self.read_routes() if self.read_routes else None,
            is_first_on_new_weights=self.is_first_on_new_weights,
        )
        for name, error in self.errors.items():
            output.refuse(name, error)
        for name in self.writers.keys() - self.errors.keys():
            try:
                self.writers[name]()
            except OSError as error:
                message = f"Cannot save the hidden states: {error}"
                output.refuse(name, RequestError("storage_error", message))
        return output

    def get_kv_connector_output(self) -> None:
        """With a connector, `OutputWithTransfers` wraps this output."""
