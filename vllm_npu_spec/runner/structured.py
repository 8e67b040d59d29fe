"""The exchange with the scheduler's grammars: real drafts go out, and bitmasks come back."""

from vllm_npu_spec.runner.planner import Plan
from vllm_npu_spec.runner.schedule import GrammarMasks, Schedule
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.sampling.grammar import Grammar
from vllm_npu_spec.state.rows import Request


class GrammarExchange:
    def __init__(self, step: Step, max_drafts: int) -> None:
        self.step, self.max_drafts = step, max_drafts
        self._shown: set[str] = set()

    def show_drafts(self, requests: dict[str, Request]) -> dict[str, list[int]]:
        """Waits for the device, but only for a grammar: else the number of drafts is enough."""
        drafts = {name: [-1] * self.max_drafts for name in requests}
        rows = {name: r.row for name, r in requests.items() if Grammar.applies(r.sampling_params)}
        if rows:
            real = self.step.rows.read_drafts(list(rows.values()), self.max_drafts)
            drafts.update(zip(rows, real, strict=True))
        self._shown = set(rows)
        return drafts

    def take_masks(self, plan: Plan, schedule: Schedule, masks: GrammarMasks) -> list[str]:
        """Return the requests that may accept no draft in this step.

        The masks that follow a draft which the scheduler has not seen allow everything.
        """
        shown, self._shown = self._shown, set()
        layout = plan.launch.batch.sampled
        structured = {
            name: range(layout.host_starts[place], layout.host_starts[place + 1])
            for (name, request), place in zip(
                plan.requests.items(), plan.last_segments, strict=True
            )
            if Grammar.applies(request.sampling_params)
        }
        if structured:
            self.step.sampler.grammar.set_masks(structured, *masks)
        drafts = schedule.drafts
        return [name for name in structured if name not in shown and -1 in drafts.get(name, ())]
