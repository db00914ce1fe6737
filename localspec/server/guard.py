"""Keeps web pages and strangers away from the server."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec.server.refusal import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, local: bool, api_key: str | None) -> None:
        self._app = app
        self._local = local
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(Headers(scope=scope), scope["path"]) if "headers" in scope else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> Refusal | None:
        # A page can point its own name at 127.0.0.1, but the Host header still gives it away.
        if self._local and not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
            return Refusal(403, "The Host header is not this machine. Use 127.0.0.1 or localhost.")
        if "origin" in headers:
            return Refusal(
                403, "Requests with an Origin header come from web pages; none is served."
            )
        if self._api_key and path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not right:
                advice = "Send the server's key as `Authorization: Bearer KEY`."
                return Refusal(401, advice, code="invalid_api_key")
        return None
