"""`localspec serve`: runs the server."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from localspec.settings.reader import read_defaults
from localspec_tui.cli.loads import load_showing_progress, with_settings
from localspec_tui.cli.output import tell
from localspec_tui.cli.parameters import (
    Host,
    LoadKeywords,
    OptionalModel,
    loads_a_model,
    usage_errors,
)

if TYPE_CHECKING:
    from localspec.server.pool import ModelPool


@loads_a_model
def serve(
    loading: LoadKeywords,
    model: OptionalModel = None,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[
        str | None, typer.Option(envvar="LOCALSPEC_API_KEY", help="Needed beyond loopback.")
    ] = None,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait.")] = 32,
    keep_alive: Annotated[
        str, typer.Option(help="Without MODEL: how long an idle model stays; -1 is for ever.")
    ] = "5m",
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web page's origin, such as http://localhost:5173.")
    ] = None,
    truncate: Annotated[
        bool | None,
        typer.Option(
            help="Drop the oldest turns of a chat that does not fit, or never. "
            "[default: if the request asks]"
        ),
    ] = None,
) -> None:
    """Serve all installed models, or one, to OpenAI, Anthropic, Ollama and llama.cpp clients."""
    from localspec.server import instances
    from localspec.server.app import listen, make_server
    from localspec.server.pool import seconds_of
    from localspec.server.security import origin_of

    with usage_errors():
        origins, seconds = list(map(origin_of, allow_origin or ())), seconds_of(keep_alive)
    _exit_on_signals()
    with (
        listen(host, port, api_key) as listener,
        contextlib.closing(_pool(model, loading, seconds)) as pool,
    ):
        port = listener.getsockname()[1]
        here = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}.get(host, host)
        server = make_server(pool, host, api_key, queue, origins=origins, truncate=truncate)
        with instances.announced(_url(here, port)), _logging():
            served = pool.names.only.name if pool.names.only else "all installed models"
            tell(f"Serving {served} at {_url(host, port)}/v1")
            server.run([listener])


def _exit_on_signals() -> None:
    """Makes signals end the server as Ctrl+C does, where Python would die with nothing closed.

    uvicorn takes SIGTERM and SIGBREAK while it runs, and raises them again when it has stopped.
    """
    handlers = {
        "SIGTERM": lambda *_: sys.exit(),
        "SIGBREAK": lambda *_: sys.exit(),
        "SIGHUP": lambda *_: signal.raise_signal(signal.SIGTERM),
    }
    for name, handler in handlers.items():
        # One that is ignored, as under nohup, stays so.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, handler)


def _pool(name: str | None, loading: LoadKeywords, keep_alive: float) -> "ModelPool":
    from localspec.server.names import ModelNames
    from localspec.server.pool import ModelPool

    settings = read_defaults(notify=tell)
    presets = settings.presets
    if name is None:
        return ModelPool(ModelNames(presets, settings.model), loading, keep_alive, settings.load)
    preset = settings.presets.get(name)
    chosen, loading = with_settings(None if preset else name, loading, preset, settings)
    model = load_showing_progress(chosen or name, loading)
    pool = ModelPool.of(model, presets, name)
    for notice in pool.entries[0].details.notices:
        tell(notice)
    return pool


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def _logging() -> Iterator[None]:
    """A thread writes the log, so that a terminal that is paused holds up no request."""
    from logging.handlers import QueueHandler, QueueListener
    from queue import SimpleQueue

    class Telling(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with contextlib.suppress(OSError):
                tell(f"{time.strftime('%X', time.localtime(record.created))} {record.getMessage()}")

    records = SimpleQueue[logging.LogRecord]()
    log, writer = logging.getLogger("localspec.server"), QueueListener(records, Telling())
    log.setLevel(logging.INFO)
    log.addHandler(QueueHandler(records))
    writer.start()
    try:
        yield
    finally:
        writer.stop()
