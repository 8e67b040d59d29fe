"""When the server stops: turn new requests away, and end those that are still open."""

import asyncio
import signal
from types import FrameType
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

POLL_SECONDS = 0.2
HEALTH_ROUTES = ("/health", "/health_generate", "/ping")
STOPPING = {
    "message": "The server is shutting down. Send the request to another one.",
    "type": "ServiceUnavailableError",
    "code": 503,
}


class EndOpenRequests:
    """Finish open requests with the reason `abort`, just before vLLM kills its engine.

    vLLM kills it from another thread, `--shutdown-timeout` after the signal. What a request then
    gets is a race: an internal error, or nothing for ever, while the HTTP server waits for it.
    Until then vLLM would also call itself healthy, and fail each new request.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app, self._signalled = app, asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._signalled.is_set() and _needs_engine(scope):
            return await JSONResponse({"error": STOPPING}, 503)(scope, receive, send)
        if scope["type"] != "lifespan" or not _stops_its_engine(scope):
            return await self.app(scope, receive, send)
        ending = asyncio.create_task(self._end_requests(scope["app"].state.engine_client))
        try:
            await self.app(scope, receive, send)
        finally:
            ending.cancel()

    async def _end_requests(self, engine: Any) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            _set_on_signal(self._signalled, number)
        await self._signalled.wait()
        await asyncio.sleep(engine.vllm_config.shutdown_timeout)
        outputs = engine.output_processor
        while True:  # A request that was still being tokenized comes late.
            outputs.abort_requests(list(outputs.request_states), internal=True)
            await asyncio.sleep(POLL_SECONDS)


def _needs_engine(scope: Scope) -> bool:
    return scope.get("method") == "POST" or scope.get("path", "").endswith(HEALTH_ROUTES)


def _stops_its_engine(scope: Scope) -> bool:
    """Only vLLM's own launcher does so on a signal, and only it sets `server`."""
    state = scope["app"].state
    return all(getattr(state, name, None) is not None for name in ("server", "engine_client"))


def _set_on_signal(event: asyncio.Event, number: int) -> None:
    """The loop has one handler for each signal, which is vLLM's, so this one goes in front."""
    loop, previous = asyncio.get_running_loop(), signal.getsignal(number)

    def handle(number: int, frame: FrameType | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(event.set)
        if callable(previous):
            previous(number, frame)

    signal.signal(number, handle)
