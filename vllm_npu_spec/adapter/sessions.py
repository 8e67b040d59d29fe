"""Sessions of streaming input: one request that takes several inputs, and answers each."""

from collections import deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus, StreamingUpdate
from vllm.v1.structured_output.request import StructuredOutputRequest

# vLLM's front end builds a session's outputs by these fields of its first input.
FIXED_FIELDS = (
    "logprobs",
    "num_logprobs",
    "prompt_logprobs",
    "flat_logprobs",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)
NO_ROUTES = "Routed experts are returned for one input only. Start a new request."
PAUSED = (
    RequestStatus.WAITING,
    RequestStatus.WAITING_FOR_STREAMING_REQ,
    RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR,
)


class LaterInput(NamedTuple):
    """What vLLM's own `StreamingUpdate` leaves out."""

    grammar: StructuredOutputRequest | None
    refusal: str | None


class Sessions(Scheduler):
    """Goes ahead of the scheduler in use: one of vLLM's, or the user's subclass of one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # By session: the inputs that wait for an earlier answer, and the one to be answered next.
        self._queued_inputs: WeakKeyDictionary[Request, deque[LaterInput]] = WeakKeyDictionary()
        self._next_input: WeakKeyDictionary[Request, LaterInput] = WeakKeyDictionary()
        self._answered_sessions: set[str] = set()  # since the last step was scheduled

    def add_request(self, request: Request) -> None:
        if request.resumable and (session := self.requests.get(request.request_id)):
            refusal = NO_ROUTES if self.aux_output_connector else _refusal(session, request)
            later = LaterInput(request.structured_output_request, refusal)
            self._queued_inputs.setdefault(session, deque()).append(later)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if self._answered_sessions:
            # Workers have rows only for as many requests as may run. As after a preemption, they
            # free the session's row, and get all its tokens again with the next input.
            output.preempted_req_ids = {*(output.preempted_req_ids or ()), *self._answered_sessions}
            self._answered_sessions.clear()
        # vLLM preempts only running requests, so waiting sessions could keep the cache full.
        if self.prefill_kv_stopped and not self.running and (paused := self._paused_with_blocks()):
            self._start_over(paused[-1])
        return output

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, *args: Any, **kw: Any
    ) -> bool:
        """vLLM would fail on the blocks that paused sessions hold."""
        if reset_running_requests:
            for session in self._paused_with_blocks():
                self._start_over(session)
        return super().reset_prefix_cache(reset_running_requests, *args, **kw)

    def _paused_with_blocks(self) -> list[Request]:
        return [
            request
            for request in self.kv_holding_waiting
            if request.resumable and request.num_computed_tokens and request.status in PAUSED
        ]

    def _handle_stopped_request(self, request: Request) -> bool:
        if not (finished := super()._handle_stopped_request(request)):
            self._answered_sessions.add(request.request_id)
        return finished

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> bool:
        later = self._queued_inputs[session].popleft()
        if scores_prompt := update.sampling_params.prompt_logprobs is not None:
            # The last token that is kept scores the input's first. The one after it is dropped.
            update.sampling_params.prompt_logprob_start = session.num_tokens - 2
        if not super()._update_request_as_session(session, update):
            return False
        self._next_input[session] = later
        # Accepted drafts, or a step that was launched ahead, may have taken a recurrent state past
        # the end of the last answer. So it goes on from a snapshot, by the prefix cache.
        if scores_prompt or self.vllm_config.model_config.is_hybrid:
            self._start_over(session)
        return True

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """The grammar changes only now, as a step that was launched ahead still needed the old."""
        if later := self._next_input.get(request):
            if later.refusal:  # vLLM ends each request that is listed here with its error.
                error = RequestError(code="validation_error", message=later.refusal)
                self.grammar_compile_error_reqs[request.request_id] = error
                return False
            del self._next_input[request]
            request.stop_reason = None
            request.structured_output_request = later.grammar
            if later.grammar:
                request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        return super()._handle_blocked_waiting_request(request)

    @staticmethod
    def _holds_kv_blocks(request: Request) -> bool:
        """vLLM counts on finding each paused session in the queue of those that hold blocks."""
        paused = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
        return paused or Scheduler._holds_kv_blocks(request)

    def _start_over(self, session: Request) -> None:
        self._free_request_blocks(session)
        session.num_computed_tokens = 0
        self._refresh_queued_workload(session)


def _refusal(session: Request, later: Request) -> str | None:
    old, new = session.sampling_params, later.sampling_params
    for name in FIXED_FIELDS:
        if getattr(new, name) != getattr(old, name):
            field = "the number of logprob_token_ids" if name == "num_logprobs" else name
            return (
                f"A later streaming input cannot change {field} ({getattr(old, name)} to "
                f"{getattr(new, name)}). Give every input the same value, or start a new request."
            )
    if new.prompt_logprob_start:
        field = "prompt_logprob_start"
    elif later.kv_transfer_params not in (None, session.kv_transfer_params):
        field = "kv_transfer_params in extra_args"
    else:
        return None
    return f"Only the first streaming input can set {field}. Send later inputs without it."
