"""End the requests that are still open when the server stops."""

import asyncio

from starlette.datastructures import State
from starlette.types import ASGIApp, Receive, Scope, Send

POLL_SECONDS = 0.2


class EndOpenRequests:
    """On SIGTERM, vLLM stops its engine and cancels the task that would tell the requests so.

    They would wait for output for ever, and the HTTP server would wait for them. Here they
    finish with the reason `abort`, as vLLM intends.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await self.app(scope, receive, send)
        watch = asyncio.create_task(self._watch(scope["app"].state))
        try:
            await self.app(scope, receive, send)
        finally:
            watch.cancel()

    @staticmethod
    async def _watch(state: State) -> None:
        server, engine = getattr(state, "server", None), getattr(state, "engine_client", None)
        while server and engine:
            await asyncio.sleep(POLL_SECONDS)
            if server.should_exit and engine.errored:  # only after `--shutdown-timeout` has passed
                outputs = engine.output_processor
                outputs.abort_requests(list(outputs.request_states), internal=True)
