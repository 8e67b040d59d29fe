"""The plugin's one middleware in vLLM's API server."""

import json
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_npu_spec.adapter.refusals.calls import route_refusal
from vllm_npu_spec.adapter.refusals.requests import beam_search_refusal
from vllm_npu_spec.adapter.server import shutdown
from vllm_npu_spec.adapter.server.startup import stop_explaining

Edit = Callable[[Any, Any], None]  # takes the request and the answer, and changes the answer


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(scope, receive, send)
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        state, path = scope["app"].state, scope["path"].removeprefix(scope.get("root_path", ""))
        if shutdown.is_turned_away(state, scope["method"], path):
            answer = _error(shutdown.STOPPING, "ServiceUnavailableError", 503)
        elif refusal := route_refusal(path, QueryParams(scope["query_string"]), state.args):
            answer = _error(refusal, "BadRequestError", 400)
        elif scope["method"] == "POST":
            return await Exchange(state, path, receive, send).run(self.app, scope)
        else:
            answer = self.app
        await answer(scope, receive, send)

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        stop_explaining()
        state = scope["app"].state
        if getattr(state, "engine_client", None) is not None:
            shutdown.report_aborts(state)
            scope["app"].state = shutdown.AbortsWhenDraining(state)
        await self.app(scope, receive, send)


class Exchange:
    """One POST and its answer. Only the few that are refused or edited are parsed a second time."""

    def __init__(self, state: Any, path: str, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._may_prefill = path == "/v1/completions" and state.args.kv_transfer_config
        self._request, self._answer = bytearray(), bytearray()
        self._held: tuple[Message, Edit] | None = None  # the start of an answer, until its end

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            await app(scope, self.receive, self.send)
        except RuntimeError as error:  # Starlette's, for an error in the middle of a stream
            if not isinstance(error.__cause__, shutdown.CutOff):
                raise
            await self._send({"type": "http.response.body", "body": shutdown.CUT_OFF_EVENT})

    async def receive(self) -> Message:
        message = await self._receive()
        self._request += message.get("body", b"")
        is_whole = message["type"] == "http.request" and not message.get("more_body")
        if is_whole and b"use_beam_search" in self._request:
            with suppress(ValueError, RecursionError):  # vLLM names what is wrong with it.
                if refusal := beam_search_refusal(json.loads(self._request)):
                    raise HTTPException(HTTPStatus.BAD_REQUEST, refusal)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and (edit := self._edit_for(message)):
            self._held = message, edit
        elif self._held is None:
            self._request.clear()
            await self._send(message)
        else:
            self._answer += message.get("body", b"")
            if not message.get("more_body"):
                await self._send_edited(*self._held)

    def _edit_for(self, start: Message) -> Edit | None:
        if Headers(scope=start).get("content-type") != "application/json":
            return None
        is_prefill = self._may_prefill and b"do_remote_decode" in self._request
        return _drop_prefill_logprobs if is_prefill else None

    async def _send_edited(self, start: Message, edit: Edit) -> None:
        body = bytes(self._answer)
        with suppress(ValueError, RecursionError, KeyError, TypeError):  # Either has another form.
            answer = json.loads(body)
            edit(json.loads(self._request), answer)
            body = json.dumps(answer).encode()
        MutableHeaders(scope=start)["content-length"] = str(len(body))
        await self._send(start)
        await self._send({"type": "http.response.body", "body": body})


def _drop_prefill_logprobs(request: Any, answer: Any) -> None:
    """vllm-router puts them before the decoder's, which cover the prompt too."""
    if request["kv_transfer_params"]["do_remote_decode"]:
        for choice in answer["choices"]:
            choice["logprobs"] = None


def _error(message: str, kind: str, code: int) -> ASGIApp:
    return JSONResponse({"error": {"message": message, "type": kind, "code": code}}, code)
