"""The routes of all protocols, and the uvicorn server that serves them."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Sequence

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from localspec.api.model import Model
from localspec.errors import OptionError
from localspec.server.api_error import GONE, APIError
from localspec.server.bodies import Json
from localspec.server.connection import TimedConnection
from localspec.server.pool import ModelPool
from localspec.server.private_listener import PrivateListener
from localspec.server.protocols import (
    anthropic,
    llama_cpp,
    ollama,
    ollama_models,
    openai,
    openai_models,
    rerank,
    responses,
)
from localspec.server.request_context import RequestContext, ServerState, json_response
from localspec.server.security import guarded, is_loopback

Handler = Callable[[RequestContext], Awaitable[Response | Json]]
GRACE_SECONDS = 2
# By the status. The official clients would repeat a request that fails, and its load, twice.
_HEADERS = {
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    500: {"x-should-retry": "false"},
}


async def _health(context: RequestContext) -> Response:
    pool = context.pool
    lost = pool.names.only and pool.entries[0].details.has_lost_worker()
    status, code = ("worker lost", 503) if lost else ("ok", 200)
    return json_response({"status": status, "requests": context.state.requests}, code)


ROUTES: dict[str, Handler] = {
    "GET /health": _health,
    "POST /v1/chat/completions": openai.chat,
    "POST /chat/completions": openai.chat,
    "POST /v1/completions": openai.complete,
    "POST /v1/responses": responses.respond,
    "POST /responses": responses.respond,
    "POST /v1/embeddings": openai_models.embed,
    "POST /v1/rerank": rerank.rerank,
    "POST /v2/rerank": rerank.rerank,
    "POST /rerank": rerank.rerank,
    "POST /v1/reranking": rerank.rerank,
    "POST /reranking": rerank.rerank,
    "GET /v1/models": openai_models.list_models,
    "GET /models": openai_models.list_models,
    "GET /v1/models/{name:path}": openai_models.show_model,
    "POST /v1/messages": anthropic.messages,
    "POST /v1/messages/count_tokens": anthropic.count_tokens,
    "POST /api/chat": ollama.chat,
    "POST /api/generate": ollama.generate,
    "POST /api/embed": ollama_models.embed,
    "POST /api/embeddings": ollama_models.embed_one,
    "POST /api/show": ollama_models.show,
    "GET /api/tags": ollama_models.tags,
    "GET /api/ps": ollama_models.ps,
    "GET /api/version": ollama_models.version,
    "GET /": ollama_models.version,
    "POST /infill": llama_cpp.infill,
    "POST /completion": llama_cpp.complete,
    "POST /completions": llama_cpp.complete,
    "POST /tokenize": llama_cpp.tokenize,
    "POST /detokenize": llama_cpp.detokenize,
    "GET /props": llama_cpp.props,
}
# By the start of the path. Any other has OpenAI's shape.
_ERRORS: dict[tuple[str, ...], Callable[[APIError], Json]] = {
    ("/v1/messages",): anthropic.error_body,
    ("/api/",): ollama.error_body,
    ("/infill", "/completion", "/tokenize", "/detokenize", "/props"): llama_cpp.error_body,
}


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


def make_server(
    models: Model | ModelPool,
    host: str,
    api_key: str | None,
    queue_size: int,
    *,
    origins: Sequence[str] = (),
    truncate: bool | None = None,
    private: PrivateListener | None = None,
) -> uvicorn.Server:
    pool = models if isinstance(models, ModelPool) else ModelPool.of(models)
    state = ServerState(pool, queue_size, truncate)
    app = Starlette(
        routes=[_route(state, route, handler) for route, handler in ROUTES.items()],
        exception_handlers={HTTPException: _no_route},
    )
    config = uvicorn.Config(
        guarded(app, is_loopback(host), api_key, origins, _error_response),
        http=TimedConnection,
        log_level="warning",
        lifespan="off",
        ws="none",
        # Longer than clients keep an idle connection, or one may be closed just as it is reused.
        timeout_keep_alive=30,
        timeout_graceful_shutdown=GRACE_SECONDS + 5,
    )

    class GracefulServer(uvicorn.Server):
        async def main_loop(self) -> None:
            async with (
                private.serving(pool, GRACE_SECONDS) if private else contextlib.nullcontext()
            ):
                await super().main_loop()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """uvicorn would cut off the replies that are left, each with a traceback."""
            asyncio.get_running_loop().call_later(GRACE_SECONDS, state.stopped.set)
            await super().shutdown(sockets)

    return GracefulServer(config)


def _route(state: ServerState, route: str, handler: Handler) -> Route:
    async def endpoint(request: Request) -> Response:
        context, status = RequestContext(state, request), GONE
        try:
            result = await handler(context)
            status = 200
            return result if isinstance(result, Response) else json_response(result)
        except ClientDisconnect:
            return _error_response(request, APIError(GONE, "The body was cut off."))
        except Exception as error:
            failure = APIError.of(error)
            status = failure.status
            return _error_response(request, failure)
        finally:
            context.release(status)

    method, path = route.split()
    return Route(path, endpoint, methods=[method])


def _error_response(request: Request, error: APIError) -> Response:
    shapes = (
        shape for starts, shape in _ERRORS.items() if request.scope["path"].startswith(starts)
    )
    headers = _HEADERS.get(error.status)
    return json_response(next(shapes, openai.error_body)(error), error.status, headers)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
    return _error_response(request, APIError(error.status_code, message))
