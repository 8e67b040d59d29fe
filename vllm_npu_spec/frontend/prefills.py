"""Leave the logprobs out of a prefiller's answer to a router.

vllm-router puts the prefiller's logprobs before the decoder's. But a decoder that is asked for the
prompt's logprobs computes them itself, so they would come twice.
"""

import json
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class PrefillsWithoutLogprobs:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        merged = scope.get("path", "").endswith("/v1/completions")  # on this route alone
        if not (merged and scope["app"].state.args.kv_transfer_config):
            return await self.app(scope, receive, send)
        request, held = bytearray(), list[Message]()

        async def receive_and_keep() -> Message:
            message = await receive()
            request.extend(message.get("body", b""))
            return message

        async def edit_and_send(message: Message) -> None:
            if _is_whole_answer(message) and _is_prefill(request):
                held.append(message)  # Its Content-Length will change.
                return
            if held:
                start, answer = held.pop(), json.loads(message["body"])
                for choice in answer["choices"]:
                    choice["logprobs"] = None
                message["body"] = json.dumps(answer).encode()
                MutableHeaders(scope=start)["content-length"] = str(len(message["body"]))
                await send(start)
            await send(message)

        await self.app(scope, receive_and_keep, edit_and_send)


def _is_whole_answer(message: Message) -> bool:
    """True for the start of a successful response that is not a stream."""
    return (
        message.get("status") == 200
        and Headers(scope=message).get("content-type") == "application/json"
    )


def _is_prefill(request: bytearray) -> bool:
    if b"do_remote_decode" in request:  # Other requests are not parsed a second time.
        with suppress(KeyError, TypeError):
            return bool(json.loads(request)["kv_transfer_params"]["do_remote_decode"])
    return False
