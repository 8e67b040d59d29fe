"""The running requests, kept in step with the scheduler."""

from torch import Tensor

from vllm_npu_spec.runner.prompt_logprobs import PromptLogprobs
from vllm_npu_spec.runner.schedule import NewRequest, Schedule
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.state.rows import Request


class Requests(dict[str, Request]):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self.variants: dict[str, Variant] = {}
        self.prompt_logprobs: dict[str, PromptLogprobs] = {}

    def update_from(self, schedule: Schedule) -> None:
        for name in schedule.ended:
            self._remove(name)
        for name, new in schedule.new.items():
            self._admit(name, new, schedule.computed_bounds[name])
        for name, bound in schedule.computed_bounds.items():
            self[name].computed_bound = bound
        new_blocks = {self[name].row: blocks for name, blocks in schedule.new_blocks.items()}
        self.step.cache.tables.append(new_blocks)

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

    def _admit(self, name: str, new: NewRequest, computed: int) -> None:
        step = self.step
        request = self[name] = step.rows.admit(*new, computed)
        step.cache.tables.clear(request.row)
        step.target.state.clear_row(request.row)
        self.variants[name] = step.sampler.admit(request)
        if step.proposer:
            step.proposer.admit(request)
        if step.lookup:
            step.lookup.admit(request)
        if PromptLogprobs.wanted(request):
            self.prompt_logprobs[name] = PromptLogprobs(step.rows.device, step, request)

    def _remove(self, request_id: str) -> None:
        if request := self.pop(request_id, None):
            self.step.rows.release(request)
            del self.variants[request_id]
            self.prompt_logprobs.pop(request_id, None)
