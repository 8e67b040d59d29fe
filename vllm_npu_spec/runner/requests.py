"""The running requests, kept in step with the scheduler."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from vllm_npu_spec.lora.library import Library
from vllm_npu_spec.runner.pictures import Pictures
from vllm_npu_spec.runner.prompt_logprobs import PromptLogprobs
from vllm_npu_spec.runner.schedule import NewRequest, Schedule
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.sampling.variant import Variant
from vllm_npu_spec.state.rows import Request


class Requests(dict[str, Request]):
    def __init__(self, step: Step, adapters: Library | None, pictures: Pictures | None) -> None:
        super().__init__()
        self.step, self.adapters, self.pictures = step, adapters, pictures
        self.refusals: dict[str, str] = {}  # They run until the scheduler has read why.
        self.variants: dict[str, Variant] = {}
        self.prompt_logprobs: dict[str, PromptLogprobs] = {}
        self._snapshots_due: dict[int, list[int]] = {}  # blocks by row, to fill after this step

    def update_from(self, schedule: Schedule) -> None:
        """Once `end` has freed the rows."""
        for name, new in schedule.new.items():
            self._admit(name, new, schedule.computed_bounds[name])
        for name, bound in schedule.computed_bounds.items():
            self[name].computed_bound = bound
        new_blocks = {self[name].row: blocks for name, blocks in schedule.new_blocks.items()}
        cache = self.step.cache
        if snapshots := cache.snapshots:  # Their blocks come as a last group, which has no table.
            due = {row: blocks[-1] for row, blocks in new_blocks.items() if blocks[-1]}
            for request in (self[name] for name in schedule.new):
                if request.computed_bound:
                    blocks, count = due[request.row], snapshots.num_blocks
                    snapshots.restore(request.row, blocks[:count], cache.stacks)
                    due[request.row] = blocks[count:]
            self._snapshots_due = {row: blocks for row, blocks in due.items() if blocks}
            new_blocks = {row: blocks[:-1] for row, blocks in new_blocks.items()}
        cache.tables.append(new_blocks)
        if self.adapters and schedule.num_tokens:
            self.adapters.write()
        if self.pictures:
            self.refusals |= self.pictures.encode(schedule.encoder)

    def end(self, names: list[str]) -> None:
        for name in names:
            self._remove(name)

    def runs_eagerly(self, name: str, length: int) -> bool:
        """Prompt logprobs need the states of the whole prompt, and a graph embeds only tokens."""
        sees = self.pictures is not None and self.pictures.touches(name, length)
        return sees or name in self.prompt_logprobs

    def save_snapshots(self) -> None:
        if snapshots := self.step.cache.snapshots:
            for row, blocks in self._snapshots_due.items():
                snapshots.save(row, blocks, self.step.cache.stacks)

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
        request = self[name] = step.rows.admit(*new[:3], computed)
        if self.adapters:
            with self._refusing(name):
                self.adapters.admit(request.row, new.adapter)
        if self.pictures:
            with self._refusing(name):
                self.pictures.admit(name, request, new.pictures)
        step.cache.tables.clear(request.row)
        step.target.state.clear_row(request.row)
        self.variants[name] = step.sampler.admit(request)
        if step.proposer:
            step.proposer.admit(request)
        if step.lookup:
            step.lookup.admit(request)
        if PromptLogprobs.wanted(request):
            self.prompt_logprobs[name] = PromptLogprobs(step.rows.device, step, request)

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.refusals[name] = str(error)

    def _remove(self, request_id: str) -> None:
        if request := self.pop(request_id, None):
            self.step.rows.release(request)
            if self.adapters:
                self.adapters.release(request.row)
            if self.pictures:
                self.pictures.release(request_id)
            del self.variants[request_id]
            self.refusals.pop(request_id, None)
            self.prompt_logprobs.pop(request_id, None)
