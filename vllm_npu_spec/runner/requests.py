"""The running requests, kept in step with the scheduler."""

from torch import Tensor
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_npu_spec.runner.prompt_logprobs import PromptLogprobs
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.state.rows import Request


class Requests(dict[str, Request]):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self.variants: dict[str, Variant] = {}
        self.prompt_logprobs: dict[str, PromptLogprobs] = {}

    def update_from(self, schedule: SchedulerOutput) -> None:
        # A preempted request comes back as a new one, with its output so far in its prefill.
        # A session of streaming input is listed as preempted after each answer.
        for request_id in sorted({*schedule.finished_req_ids, *(schedule.preempted_req_ids or ())}):
            self._remove(request_id)
        blocks = [(self._admit(new), new.block_ids[0]) for new in schedule.scheduled_new_reqs]
        cached = schedule.scheduled_cached_reqs
        changes = zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
        for request_id, computed_bound, new_blocks in changes:
            request = self[request_id]
            request.computed_bound = computed_bound
            if new_blocks:
                blocks.append((request, new_blocks[0]))
        self.step.rows.append_blocks(blocks)

    def score_prompts(self, chunks: dict[str, int], hidden: Tensor) -> dict[str, PromptLogprobs]:
        """Score the prefills, whose states come last in `hidden`. Return the finished prompts."""
        complete, first = {}, len(hidden) - sum(chunks.values())
        for name, length in chunks.items():
            if name in self.prompt_logprobs:
                self.prompt_logprobs[name].add_chunk(hidden[first : first + length])
                if length == self[name].prefill_left:
                    complete[name] = self.prompt_logprobs.pop(name)
            first += length
        return complete

    def _admit(self, new: NewRequestData) -> Request:
        rows = self.step.rows
        request = self[new.req_id] = rows.admit(
            new.sampling_params, new.prefill_token_ids, new.prompt_len, new.num_computed_tokens
        )
        self.step.target.state.clear_row(request.row)
        self.variants[new.req_id] = self.step.sampler.admit(request)
        if PromptLogprobs.wanted(request):
            self.prompt_logprobs[new.req_id] = PromptLogprobs(rows.device, self.step, request)
        return request

    def _remove(self, request_id: str) -> None:
        if request := self.pop(request_id, None):
            self.step.rows.release(request)
            del self.variants[request_id]
            self.prompt_logprobs.pop(request_id, None)
