"""Read vLLM's schedule of a step into the runner's own record."""

from vllm.config import SpeculativeConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_npu_spec.runner.schedule import EncoderWork, GrammarMasks, NewRequest, Schedule


def read_schedule(output: SchedulerOutput, spec: SpeculativeConfig | None) -> Schedule:
    news, running = output.scheduled_new_reqs, output.scheduled_cached_reqs
    computed = {new.req_id: new.num_computed_tokens for new in news}
    computed.update(zip(running.req_ids, running.num_computed_tokens, strict=True))
    blocks = {new.req_id: new.block_ids for new in news}
    blocks.update(zip(running.req_ids, running.new_block_ids, strict=True))
    k = spec.num_speculative_tokens if spec else 0
    if spec and spec.num_speculative_tokens_per_batch_size:
        k = output.num_spec_tokens_to_schedule
    return Schedule(
        # A session of streaming input is listed as preempted after each answer.
        ended=sorted({*output.finished_req_ids, *(output.preempted_req_ids or ())}),
        new={
            new.req_id: NewRequest(
                new.sampling_params,
                new.prefill_token_ids,
                new.prompt_len,
                new.lora_request,
                new.mm_features or [],
            )
            for new in news
        },
        computed_bounds=computed,
        new_blocks={name: ids for name, ids in blocks.items() if ids},
        num_tokens=output.num_scheduled_tokens,
        drafts=output.scheduled_spec_decode_tokens,
        encoder=EncoderWork(
            output.scheduled_encoder_inputs,
            output.encoder_input_updates or {},
            output.free_encoder_mm_hashes,
        ),
        k=k,
        needs_drafts=not output.skip_drafts,
    )


def read_masks(output: GrammarOutput | None) -> GrammarMasks:
    if output is None:
        return GrammarMasks([], None)
    return GrammarMasks(output.structured_output_request_ids, output.grammar_bitmask)
