"""What each decode step accepted, and whether the reference drafter would have had it so."""

from typing import NamedTuple

from tests.helpers.margins import EXACT, assert_no_gaps, gaps_to_best, lead_of


class Step(NamedTuple):
    text: list[int]  # before the step
    tokens: list[int]  # the accepted drafts, then the target's own token
    accepted: int
    verified: int
    exact: bool = EXACT  # whether its engine is held to the float32 margin


def record_steps(llm):
    """A list that grows as the engine runs. It listens on the host, so steps still overlap."""
    scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, []
    update = scheduler.update_from_output

    def listen(schedule, output):
        drafts = output.num_verified_tokens_per_req or ()
        for name, tokens, verified in zip(
            output.req_ids, output.sampled_token_ids or (), drafts, strict=False
        ):
            if verified and (request := scheduler.requests.get(name)):
                text = list(request.all_token_ids)
                steps.append(Step(text, list(tokens), len(tokens) - 1, verified, llm.exact))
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
        gaps = gaps_to_best(logits, tokens)
        if step.accepted < len(tokens):
            gaps[-1] = lead_of(logits[-1], tokens[-1])
        verdict = "accepted" if gaps.argmax() < step.accepted else "rejected"
        assert_no_gaps(gaps, step.exact, f"after {len(step.text)} tokens, the {verdict} draft")
