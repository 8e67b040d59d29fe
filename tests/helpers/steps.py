"""What each decode step accepted, and whether the reference drafter would have had it so."""

from collections import deque
from typing import NamedTuple

from tests.helpers.copies import Drafts, copied_places
from tests.helpers.margins import EXACT, assert_no_gaps, gaps_to_best, lead_of


class Step(NamedTuple):
    text: list[int]  # before the step
    tokens: list[int]  # the accepted drafts, then the target's own token
    accepted: int
    verified: int
    exact: bool = EXACT  # whether its engine is held to the float32 margin
    copied: dict = {}  # noqa: RUF012  as `Drafts.copied`


def record_contests(llm):
    """For each launch, a function that gives what lookup did to the drafts that it verifies.

    Of workers in other processes it tells nothing.
    """
    launches, driver = deque(), getattr(llm.llm_engine.model_executor, "driver_worker", None)
    if driver is None or not (runner := driver.worker.runner).step.lookup:
        return launches
    launch = runner.launch

    def listen(*args):
        rows = {name: request.row for name, request in runner.requests.items()}
        records = runner.step.lookup.trust.records.clone()
        launches.append(lambda: {name: records[row].cpu() for name, row in rows.items()})
        return launch(*args)

    runner.launch = listen
    return launches


def record_steps(llm):
    """A list that grows as the engine runs. It listens on the host, so steps still overlap."""
    scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, []
    update, launches = scheduler.update_from_output, record_contests(llm)

    def listen(schedule, output):
        drafts = output.num_verified_tokens_per_req or ()
        contests = launches.popleft()() if launches and output.req_ids else {}
        for name, tokens, verified in zip(
            output.req_ids, output.sampled_token_ids or (), drafts, strict=False
        ):
            if verified and (request := scheduler.requests.get(name)):
                text = list(request.all_token_ids)
                copied = copied_places(contests[name]) if contests else {}
                steps.append(Step(text, list(tokens), len(tokens) - 1, verified, llm.exact, copied))
        return update(schedule, output)

    scheduler.update_from_output = listen
    return steps


def steps_of_reply(prompt, reply):
    """From a completion under `--per-request-spec-decode-metrics detailed`."""
    report, output = reply.metrics["speculative_decoding"], reply.choices[0].token_ids
    counts = list(zip(report["per_step_accepted"], report["per_step_verified"], strict=True))
    # The first token comes from a prefill, unless the scheduler shaped that like a decode.
    steps, at = [], 1 if counts[0][1] else 0
    for accepted, verified in counts:
        if verified:
            tokens = output[at : at + accepted + 1]  # fewer where the request ends
            steps.append(Step(prompt + output[:at], tokens, accepted, verified))
        at += accepted + 1
    return steps


def assert_acceptance_is_due(steps, drafter):
    """An accepted draft is the drafter's best, and a rejection is where its best was another token.

    `drafter(text, drafts)` gives the reference's logits before each draft.
    """
    for step in steps:
        tokens = step.tokens[: step.verified]
        logits = drafter(step.text, tokens)
        own = Drafts(tokens, step.copied).before_lookup()
        gaps = gaps_to_best(logits, own)
        if step.accepted < len(tokens) and step.accepted not in step.copied:
            gaps[-1] = lead_of(logits[-1], tokens[-1])
        verdict = "accepted" if gaps.argmax() < step.accepted else "rejected"
        assert_no_gaps(gaps, step.exact, f"after {len(step.text)} tokens, the {verdict} draft")
