"""End the requests that are still open when the server stops."""

import asyncio
import signal
from types import FrameType

from starlette.datastructures import State
from starlette.types import ASGIApp, Receive, Scope, Send

POLL_SECONDS = 0.2


class EndOpenRequests:
    """Finish open requests with the reason `abort`, just before vLLM kills its engine.

    vLLM kills it from another thread, `--shutdown-timeout` after the signal. What a request then
    gets is a race: an internal error, or nothing for ever, while the HTTP server waits for it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" or not _runs_an_engine(scope["app"].state):
            return await self.app(scope, receive, send)
        ending = asyncio.create_task(_end_requests(scope["app"].state))
        try:
            await self.app(scope, receive, send)
        finally:
            ending.cancel()


def _runs_an_engine(state: State) -> bool:
    """Only vLLM's own launcher sets `server`, and only it stops the engine on a signal."""
    return all(getattr(state, name, None) is not None for name in ("server", "engine_client"))


async def _end_requests(state: State) -> None:
    engine, signalled = state.engine_client, asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        _set_on_signal(signalled, number)
    await signalled.wait()
    await asyncio.sleep(engine.vllm_config.shutdown_timeout)
    outputs = engine.output_processor
    while True:  # A request that was still being tokenized comes late.
        outputs.abort_requests(list(outputs.request_states), internal=True)
        await asyncio.sleep(POLL_SECONDS)


def _set_on_signal(event: asyncio.Event, number: int) -> None:
    """The loop has one handler for each signal, which is vLLM's, so this one goes in front."""
    loop, previous = asyncio.get_running_loop(), signal.getsignal(number)

    def handle(number: int, frame: FrameType | None) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(event.set)
        if callable(previous):
            previous(number, frame)

    signal.signal(number, handle)
