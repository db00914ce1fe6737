"""The routes, and the socket that they are served on."""

import socket
import time

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from localspec.api.model import Model, engine_of
from localspec.errors import OptionError
from localspec.server.bodies import ChatBody, CompletionBody
from localspec.server.exchange import Queue, answer
from localspec.server.guard import Guard, is_loopback
from localspec.server.refusal import Refusal


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Binds before the model is loaded, so that a mistake shows at once."""
    if not is_loopback(host) and not api_key:
        raise OptionError(
            f"Other machines can reach {host}, so it needs a key. "
            "Give --api-key, or set LOCALSPEC_API_KEY."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(model: Model, host: str, api_key: str | None, queue_size: int) -> uvicorn.Server:
    engine = engine_of(model)
    queue = Queue(engine.parallel, queue_size)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "local"}

    async def chat(request: Request) -> Response:
        return await answer(model, queue, request, await ChatBody.read(request))

    async def complete(request: Request) -> Response:
        return await answer(model, queue, request, await CompletionBody.read(request))

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def health(request: Request) -> Response:
        status, code = ("worker lost", 503) if engine.links.loss else ("ok", 200)
        return JSONResponse({"status": status, "requests": queue.requests}, code)

    app = Starlette(
        routes=[
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", complete, methods=["POST"]),
            Route("/v1/models", models),
            Route("/health", health),
        ],
        exception_handlers=dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _refuse),
    )
    guarded = Guard(app, is_loopback(host), api_key)
    return uvicorn.Server(
        uvicorn.Config(guarded, log_level="warning", lifespan="off", timeout_graceful_shutdown=2)
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path}.")
    return (
        error if isinstance(error, Refusal) else Refusal(400, "The body was cut off.")
    ).response()
