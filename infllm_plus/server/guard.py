"""What a request must pass before its body is parsed: the key, the length of the queue, and the body's size."""

import asyncio
import hashlib
import hmac
import json
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infllm_plus.server.errors import ApiError
from infllm_plus.server.limits import Limits
from infllm_plus.server.metrics import Metrics

CLIENT_LEFT = 499  # Nobody receives it. It is nginx's number, for the metrics.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Guard:
    """ASGI middleware. A request holds its place from its headers to its last byte, so bodies are bounded too."""

    def __init__(self, app: ASGIApp, api_key: str | None, limits: Limits, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._digest = None if api_key is None else _digest(api_key.encode())
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["method"] == "POST"

        async def counting(message: Message) -> None:
            if is_post and message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        if scope["path"] != "/health" and not self._has_key(scope):
            refusal = ApiError(
                "The API key is missing or wrong. Send it as a bearer token.", None, 401, "invalid_api_key"
            )
            return await error_response(refusal)(scope, receive, counting)
        if is_post and self._requests >= self._limits.requests:
            refusal = ApiError(f"This server already has its {self._requests} requests. Try again later.", None, 429)
            return await error_response(refusal)(scope, receive, counting)
        self._requests += is_post
        self._metrics.requests.set(self._requests)
        try:
            return await self._app(scope, receive, counting)
        finally:
            self._requests -= is_post
            self._metrics.requests.set(self._requests)

    def _has_key(self, scope: Scope) -> bool:
        """Digests are compared, so that not even the key's length shows in the time taken."""
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return self._digest is None or (hmac.compare_digest(_digest(key), self._digest) and scheme.lower() == b"bearer")


async def read_body(request: Request, limits: Limits) -> bytearray:
    # A web page may post other types to any address without asking, a loopback one too.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("The body must be JSON. Send the header Content-Type: application/json.")
    too_large = ApiError(f"The body exceeds this server's limit of {limits.body_bytes:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise too_large
    data = bytearray()

    async def read() -> None:
        async for piece in request.stream():
            data.extend(piece)
            if len(data) > limits.body_bytes:
                raise too_large

    try:
        await asyncio.wait_for(read(), limits.body_seconds)
    except asyncio.TimeoutError:
        raise ApiError(f"The body did not arrive within {limits.body_seconds:g} seconds.", status=408) from None
    except ClientDisconnect:
        raise ApiError("The client left.", status=CLIENT_LEFT) from None
    return data


def json_response(content: Any, status: int = 200) -> Response:
    """In ASCII, since a refusal may quote a lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
