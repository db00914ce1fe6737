"""Keeps web pages and strangers away from the server."""

import ipaddress
import re
import secrets
from collections.abc import Callable, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from localspec.errors import OptionError
from localspec.server.api_error import APIError

DROPPED_HEADER = "x-localspec-dropped-messages"
ErrorResponse = Callable[[Request, APIError], Response]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def origin_of(text: str) -> str:
    """The origin, spelled as a browser sends it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^\s/*?#@]+", origin):
        raise OptionError(
            f"{text!r} is not one origin. Give a scheme and a host, as in http://localhost:5173."
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def offered_keys(request: Request) -> list[str]:
    """The distinct keys in a request's headers, whether or not the server asks for one."""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    keys = {request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""}
    return sorted(keys - {""})


def guarded(
    app: ASGIApp, local: bool, api_key: str | None, origins: Sequence[str], respond: ErrorResponse
) -> ASGIApp:
    """The key is checked after CORS, as a preflight has none and a page must see its 401."""

    def check_source(request: Request) -> APIError | None:
        headers = request.headers
        # A page can point its own name at 127.0.0.1, but the Host header still gives it away.
        if local and not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
            return APIError(403, "The Host header is not this machine. Use 127.0.0.1 or localhost.")
        # A page's image or script is fetched with no Origin.
        from_page = "origin" in headers or headers.get("sec-fetch-site", "").endswith("-site")
        if from_page and headers.get("origin") not in origins:
            return APIError(403, "This web page is not served. Name its origin in --allow-origin.")
        return None

    def check_key(request: Request) -> APIError | None:
        if not api_key or request.scope["path"] == "/health":
            return None
        offered = offered_keys(request)
        if any(secrets.compare_digest(key.encode("latin-1"), api_key.encode()) for key in offered):
            return None
        advice = "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        return APIError(401, advice, code="invalid_api_key")

    def behind(check: Callable[[Request], APIError | None], inner: ASGIApp) -> ASGIApp:
        async def outer(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope)
            error = check(request)
            await (respond(request, error) if error else inner)(scope, receive, send)

        return outer

    shared = CORSMiddleware(
        behind(check_key, app),
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=(DROPPED_HEADER, "retry-after"),
    )
    return behind(check_source, shared)
