"""Answers that a stopping server or an abort cuts off must not look whole."""

import asyncio
import json
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError, RetryableRequestError
from vllm.outputs import RequestOutput

POLL_SECONDS = 0.05
CUT_OFF = "The answer was cut off, as the server stopped or aborted it. Send the request again."
STOPPING = "The server is shutting down. Send the request to another one."
HEALTH_ROUTES = ("/health", "/health_generate", "/ping")
CUT_OFF_EVENT = "event: error\ndata: {}\n\n".format(
    json.dumps({"type": "error", "message": CUT_OFF, "error": {"message": CUT_OFF, "code": 503}})
).encode()


class CutOff(GracefulHTTPError):
    def __init__(self) -> None:
        super().__init__(CUT_OFF, HTTPStatus.SERVICE_UNAVAILABLE)


class AbortsFail:
    """The engine, for a route that would report an aborted request as a finished one."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(self, *args: Any, **kwargs: Any) -> AsyncIterator[RequestOutput]:
        outputs = self._engine.generate(*args, **kwargs)
        try:
            async for output in outputs:
                if any(choice.finish_reason == "abort" for choice in output.outputs):
                    self.on_abort(output)
                yield output
        finally:
            await outputs.aclose()  # This aborts the request of a client that has hung up.

    def on_abort(self, output: RequestOutput) -> None:
        raise RetryableRequestError(CUT_OFF)


class ResponsesAbortsFail(AbortsFail):
    def __init__(self, handler: Any) -> None:
        super().__init__(handler.engine_client)
        self._background = handler.background_tasks

    def on_abort(self, output: RequestOutput) -> None:
        if not output.request_id.startswith(tuple(self._background)):
            raise CutOff  # vLLM's stream cannot encode the other kind of error.
        # After an error, a stored response would stay `queued`. This makes it `incomplete`.
        output.outputs[0].finish_reason = "length"


def report_aborts(state: Any) -> None:
    """Completions and chats say `abort` themselves; the responses and messages APIs do not."""
    if responses := getattr(state, "openai_serving_responses", None):
        responses.engine_client = ResponsesAbortsFail(responses)
    if messages := getattr(state, "anthropic_serving_messages", None):
        messages.engine_client = AbortsFail(messages.engine_client)


def is_turned_away(state: Any, method: str, path: str) -> bool:
    """While it drains, vLLM would call itself healthy, and fail each new request with a 500."""
    needs_engine = method == "POST" or path in HEALTH_ROUTES
    return needs_engine and getattr(state, "draining", False)


class AbortsWhenDraining:
    """In place of the app's state. vLLM sets `draining`, and then kills its engine from a thread.

    Open requests must be aborted before that, or they get an internal error or hang.
    """

    def __init__(self, state: Any) -> None:
        vars(self)["_app_state"] = state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app_state, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._app_state, name, value)
        if name == "draining" and value:
            self._abort_after(self.engine_client.vllm_config.shutdown_timeout - 2 * POLL_SECONDS)

    def _abort_after(self, seconds: float) -> None:
        if seconds <= 0:
            outputs = self.engine_client.output_processor
            outputs.abort_requests(list(outputs.request_states), internal=True)
        # A request that was still being tokenized comes late.
        asyncio.get_running_loop().call_later(max(seconds, POLL_SECONDS), self._abort_after, 0)
