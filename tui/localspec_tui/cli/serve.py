"""`localspec serve`: runs the server."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import localspec
from localspec.settings.following import FollowedSettings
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
    command: typer.Context,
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
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Run in the background, until `localspec stop`.")
    ] = False,
    at_login: Annotated[
        bool | None,
        typer.Option(help="Run in the background now and at every login, or undo that."),
    ] = None,
    log_file: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve all installed models, or one, to OpenAI, Anthropic, Ollama and llama.cpp clients."""
    from localspec.server.app import listen, make_server
    from localspec.server.background import log
    from localspec.server.control import ControlListener
    from localspec.server.pool import seconds_of
    from localspec.server.private_listener import PrivateListener
    from localspec.server.security import origin_of
    from localspec_tui.cli import serve_background

    with usage_errors():
        origins, seconds = list(map(origin_of, allow_origin or ())), seconds_of(keep_alive)
    if at_login is False:
        serve_background.remove_service()
        if not detach:
            return
    if not at_login:  # That replaces its own earlier server.
        _refuse_own_port(port)
    if at_login or detach:
        serve_background.start(command, bool(at_login))
        return

    _exit_on_signals()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, api_key))
        port = listener.getsockname()[1]
        here = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}.get(host, host)
        control = stack.enter_context(contextlib.closing(ControlListener(_url(here, port))))
        private = stack.enter_context(contextlib.closing(PrivateListener()))
        control.announcement.update(port=private.port)
        if log_file:
            stack.enter_context(log.kept_small(log_file))
        stack.enter_context(_logging("%Y-%m-%d %X" if log_file else "%X"))
        pool = stack.enter_context(contextlib.closing(_pool(model, loading, seconds)))
        server = make_server(
            pool, host, api_key, queue, origins=origins, truncate=truncate, private=private
        )
        only = pool.entries[0].model if pool.names.only else None
        tell(f"Serving {only.name if only else 'all installed models'} at {_url(host, port)}/v1")
        control.unload = pool.unload_soon
        pinned = {"only": only.name, "drafts": only.drafts} if only else {}
        control.announcement.update(ready=True, **pinned)
        server.run([listener])


def _refuse_own_port(port: int) -> None:
    from localspec.api.internal import instances

    for server in instances.running():
        if server.url.endswith(f":{port}"):
            raise localspec.OptionError(
                f"Your server at {server.url} is running already. "
                "End it with `localspec stop`, or choose another --port."
            )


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

    followed = FollowedSettings(logging.getLogger("localspec.server").info)
    if name is None:
        return ModelPool(ModelNames(followed.current), loading, keep_alive)
    settings = followed.current()
    preset = settings.presets.get(name)
    chosen, loading = with_settings(None if preset else name, loading, preset, settings)
    model = load_showing_progress(chosen or name, loading)
    pool = ModelPool.of(model, followed.current, name, loading)
    for notice in pool.entries[0].details.notices:
        tell(notice)
    return pool


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def _logging(clock: str) -> Iterator[None]:
    """A thread writes the log, so that a terminal that is paused holds up no request."""
    from logging.handlers import QueueHandler, QueueListener
    from queue import SimpleQueue

    class Telling(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with contextlib.suppress(OSError):
                when = time.strftime(clock, time.localtime(record.created))
                tell(f"{when} {record.getMessage()}")

    records = SimpleQueue[logging.LogRecord]()
    log, writer = logging.getLogger("localspec.server"), QueueListener(records, Telling())
    log.setLevel(logging.INFO)
    log.addHandler(QueueHandler(records))
    writer.start()
    try:
        yield
    finally:
        writer.stop()
