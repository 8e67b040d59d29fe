"""Count the forward passes that Python runs, which a replay does not."""

from tests.helpers.engine import (
    worker_of,
)


def count_forwards(llm):
    """Calls of the target's and the draft's Python."""
    step, calls = worker_of(llm).runner.step, {"target": 0, "draft": 0}
    for role, model in (("target", step.target.model), ("draft", step.proposer.model)):
        model.register_forward_pre_hook(lambda *_, role=role: calls.update({role: calls[role] + 1}))
    worker_of(llm).model_runner._watch.accept()  # Or the hooks would bring a new capture.
    return calls
