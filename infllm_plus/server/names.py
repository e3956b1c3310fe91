"""Refusing the `Host` and `Origin` headers that a foreign web page sends.

A page at page.example can point that name at 127.0.0.1 (DNS rebinding), and the browser then lets it read this
server's replies. Its requests still say `Host: page.example`. An IP address cannot be rebound, so any is accepted.
"""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infllm_plus.server.errors import ApiError
from infllm_plus.server.guard import error_response


class KnownNames:
    """ASGI middleware. Starlette's own decides; this words its refusals, which would not name the remedy."""

    def __init__(self, app: ASGIApp, hosts: Sequence[str], origins: Sequence[str]) -> None:
        self._hosts = TrustedHostMiddleware(_mark_as_trusted, ["localhost", *hosts], www_redirect=False)
        self._cors = CORSMiddleware(app, origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        await self._hosts(scope, receive, _discard)
        if not (scope.get("is_trusted") or _is_address(host)):
            refusal = f"This server does not answer to the name {host[:100]!r}. Start it with --allow-host NAME."
        elif origin is not None and not self._cors.is_allowed_origin(origin):  # CORS alone would still run the request.
            refusal = f"This server does not answer pages from {origin[:100]!r}. Start it with --allow-origin URL."
        else:
            return await self._cors(scope, receive, send)
        return await error_response(ApiError(refusal, status=403))(scope, receive, send)


def _is_address(host: str) -> bool:
    try:
        return "@" not in host and ipaddress.ip_address(urlsplit(f"//{host}").hostname or "") is not None
    except ValueError:
        return False


async def _mark_as_trusted(scope: Scope, receive: Receive, send: Send) -> None:
    scope["is_trusted"] = True


async def _discard(message: Message) -> None:
    pass
